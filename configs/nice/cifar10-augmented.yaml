extends: _augmented.yaml
data: {source: cifar10, episodes: 5}
model: {name: fast-cnn, width: 160}
epochs: 60
memory_per_class: 242
settings:
  nice: {columns: 5, turns: true, detector_options: {logit_weight: 1.0}}
