# The authors' rule for `sleep-paper degradation`: the best of 30 trials of `tune --search evolution` with seed
# 20, which began from the settings of sleep/mnist and scored clean held-out training images.
extends: noise.yaml
name: sleep-noise-authors
settings:
  sleep:
    steps: 5175
    stimulus: window
    window: 0.393
    input_rate: 239.515
    thresholds: [32.1, 16.18, 11.99]
    scales: 55.882
    increase: 0.00132
    decrease: 0.0006431
search:
  sleep:
    steps: {low: 1000, high: 20000, log: true}
    increase: {low: 0.001, high: 0.1, log: true}
    decrease: {low: 0.00001, high: 0.01, log: true}
    thresholds.0: {low: 5.0, high: 80.0, log: true}
    thresholds.1: {low: 5.0, high: 80.0, log: true}
    thresholds.2: {low: 5.0, high: 80.0, log: true}
