# The settings of the authors' code, which differ from the approximate ones in the paper's Table 1.
extends: _common.yaml
name: sleep-mnist
data: {source: mnist, episodes: 5, normalize: unit, train_per_episode: 5000}
model: {hidden: [1200, 1200], dropout: 0.25}
epochs: 2
settings:
  sleep:
    steps: 15000
    extra_steps: 5000
    stimulus: window
    window: 0.393  # 11 of 28 pixels
    input_rate: 239.515
    thresholds: [14.548, 44.560, 38.046]
    scales: 55.882
    increase: 0.032064
    decrease: 0.003344
search:
  sleep:
    lr: {low: 0.03, high: 0.12, log: true}
    input_rate: {low: 100.0, high: 300.0}
    increase: {low: 0.01, high: 0.1, log: true}
    decrease: {low: 0.001, high: 0.01, log: true}
    thresholds.0: {low: 5.0, high: 80.0, log: true}
    thresholds.1: {low: 5.0, high: 80.0, log: true}
    thresholds.2: {low: 5.0, high: 80.0, log: true}
