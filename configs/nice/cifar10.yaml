extends: _common.yaml
paper: cifar10
data: {source: cifar10, episodes: 5}
model: {name: slim-vgg11}
epochs: 50
memory_per_class: 150
settings:
  nice: &nice {batch_size: 32, lr: 0.01, weight_decay: 0.0002}
  nice-logistic:
    <<: *nice
    detector_options: {C: 0.01, max_iter: 20}
  joint: {batch_size: 32, lr: 0.01}
  icarl: {batch_size: 32, lr: 0.005}
  tamil: {batch_size: 32, lr: 0.03, code_dim: 64}
  xder: {batch_size: 64, lr: 0.005}
  der: {batch_size: 64, lr: 0.005}
  gdumb: {batch_size: 32, lr: 0.05, min_lr: 0.005, cutmix_alpha: 1.0, epochs: 500}
  er: {batch_size: 32, lr: 0.01}
  fdr: {batch_size: 32, lr: 0.005}
  agem: {batch_size: 32, lr: 0.01}  # The paper has no row for A-GEM; these are ER's.
