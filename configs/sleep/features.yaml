# The form of the paper's CUB-200 experiment with the default rule, for frozen features given by --dataset.
extends: _common.yaml
name: sleep-features
methods: [sleep, naive, joint]
seeds: [0, 1, 2]
data: {episodes: 2, class_order: shuffled, normalize: none}
model: {name: mlp, hidden: [350, 300]}
loss: cross-entropy
lr: 0.01
momentum: 0.9
batch_size: 32
epochs: 5
