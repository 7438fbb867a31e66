extends: _grey.yaml
paper: fashion
data: {source: fashion, episodes: 5}
settings:
  nice: &nice {batch_size: 32, lr: 0.005}
  nice-logistic:
    <<: *nice
    detector_options: {C: 0.4, max_iter: 50}
  icarl: {batch_size: 32, lr: 0.01}
  tamil: {batch_size: 32, lr: 0.005}
  xder: {batch_size: 128, lr: 0.001}
  der: {batch_size: 128, lr: 0.001}
  er: {batch_size: 128, lr: 0.001}
  fdr: {batch_size: 64, lr: 0.001}
  agem: {batch_size: 128, lr: 0.0001}  # The paper has no row for A-GEM; chosen on validation data.
