extends: _common.yaml
paper: tiny-imagenet
data: {source: tiny-imagenet, episodes: 5}
model: {name: resnet18}
epochs: 100
memory_per_class: 25
settings:
  nice: &nice {batch_size: 64, lr: 0.01}
  nice-logistic:
    <<: *nice
    detector_options: {C: 0.001, max_iter: 25}
  joint: {batch_size: 128, lr: 0.01}
  icarl: {batch_size: 32, lr: 0.01}
  tamil: {batch_size: 64, lr: 0.001, code_dim: 64, beta: 1.0}
  xder: {batch_size: 32, lr: 0.001}
  der: {batch_size: 32, lr: 0.001}
  gdumb: {batch_size: 32, lr: 0.01, min_lr: 0.0001, cutmix_alpha: 1.0, epochs: 3000}
  er: {batch_size: 32, lr: 0.001}
  fdr: {batch_size: 32, lr: 0.001}
  agem: {batch_size: 32, lr: 0.001}  # The paper has no row for A-GEM; these are ER's.
