# The authors' network and data with calibrated sleep, and awake settings chosen on held-out training images.
# That choice used none of the episode orders of seeds 0 to 9. Other values for sleep did no better there
# than its defaults.
extends: _common.yaml
name: sleep-mnist-tuned
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
data: {source: mnist, episodes: 5, class_order: shuffled-episodes, normalize: unit, train_per_episode: 5000}
model: {hidden: [1200, 1200], dropout: 0.25, init_range: 0.04}
loss: cross-entropy
lr: 0.05
epochs: 1
