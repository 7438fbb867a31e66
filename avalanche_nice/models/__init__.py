"""The papers' networks, as plain modules that take `input_shape` and `num_classes`."""
