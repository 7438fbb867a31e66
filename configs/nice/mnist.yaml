extends: _grey.yaml
paper: mnist
data: {source: mnist, episodes: 5}
settings:
  nice: &nice {batch_size: 32, lr: 0.01}
  nice-logistic:
    <<: *nice
    detector_options: {C: 0.4, max_iter: 50}
  icarl: {batch_size: 64, lr: 0.01}
  tamil: {batch_size: 32, lr: 0.005}
  xder: {batch_size: 128, lr: 0.005}
  der: {batch_size: 32, lr: 0.005}
  er: {batch_size: 32, lr: 0.005}
  fdr: {batch_size: 32, lr: 0.01}
  agem: {batch_size: 32, lr: 0.005}  # The paper has no row for A-GEM; these are ER's.
