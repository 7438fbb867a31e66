# Sleep with its default settings on an ordinary MLP with biases.
extends: _common.yaml
name: sleep-fashion
seeds: [0, 1, 2]
data: {source: fashion, episodes: 5, class_order: shuffled-episodes, normalize: unit}
model: {name: mlp, hidden: [400, 400]}
loss: cross-entropy
lr: 0.01
momentum: 0.9
batch_size: 64
epochs: 1
