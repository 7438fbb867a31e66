# The settings of the authors' code. The values in the paper's Table 1 do not work with this rule.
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
