# What MNIST, Fashion-MNIST and EMNIST share.
extends: _common.yaml
model: {name: small-cnn}
epochs: 25
memory_per_class: 50
settings:
  joint: {batch_size: 128, lr: 0.01}
  tamil: {code_dim: 8}
  gdumb: {batch_size: 32, lr: 0.05, min_lr: 0.005, epochs: 500}
