extends: _augmented.yaml
data: {source: cifar100, episodes: 10}
model: {name: fast-cnn, width: 320}
epochs: 40
memory_per_class: 38
settings:
  nice: {columns: 10, turns: true, detector_options: {logit_weight: 0.5}}
