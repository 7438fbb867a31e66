# The authors' network and data with the default rule. The awake settings were chosen on held-out training
# images, with seeds other than these.
extends: _common.yaml
name: sleep-mnist-tuned
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
data: {source: mnist, episodes: 5, class_order: shuffled-episodes, normalize: unit, train_per_episode: 5000}
model: {hidden: [1200, 1200], dropout: 0.25, init_range: 0.08}
loss: cross-entropy
lr: 0.1
epochs: 1
