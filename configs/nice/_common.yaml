# What the six benchmarks of the NICE supplement share (A.1, A.4). Each file adds its column of Table 1 or 2.
# The paper's p is a fifth of the epochs on every benchmark, which is the default of phase_epochs.
methods: [nice, nice-logistic, icarl, tamil, xder, der, gdumb, er, fdr, agem, naive, joint]
seeds: [0, 1, 2]
momentum: 0.9
settings:
  nice: {last_episode: final}
  nice-logistic: {last_episode: final}
  tamil: {alpha: 0.1, beta: 0.5}
  # past_margin and FDR's alpha were chosen on validation data; see docs/baselines.md.
  xder: {alpha: 0.2, beta: 0.8, past_margin: true, balance_weight: 0}
  fdr: {alpha: 1.0}
  der: {alpha: 0.2}
  naive: {batch_size: 128, lr: 0.01}
