"""Which channel of which tensor is which neuron; slicing and widening a model."""
