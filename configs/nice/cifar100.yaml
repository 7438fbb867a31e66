extends: _common.yaml
paper: cifar100
data: {source: cifar100, episodes: 10}
model: {name: slim-vgg11, init: kaiming}
epochs: 75
memory_per_class: 50
settings:
  nice: &nice {batch_size: 32, lr: 0.005, weight_decay: 0.002}
  nice-logistic:
    <<: *nice
    detector_options: {C: 0.005, max_iter: 20}
  joint: {batch_size: 32, lr: 0.005}
  icarl: {batch_size: 32, lr: 0.01}
  tamil: {batch_size: 32, lr: 0.03, code_dim: 64}
  xder: {batch_size: 32, lr: 0.001}
  der: {batch_size: 32, lr: 0.001}
  gdumb: {batch_size: 32, lr: 0.01, min_lr: 0.0001, cutmix_alpha: 1.0, epochs: 1000}
  er: {batch_size: 32, lr: 0.001}
  fdr: {batch_size: 32, lr: 0.001}
  agem: {batch_size: 32, lr: 0.001}  # The paper has no row for A-GEM; these are ER's.
