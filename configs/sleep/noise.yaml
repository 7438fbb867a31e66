# For `sleep-paper degradation`. The paper trains "sub-optimally" and gives no settings; this is one
# episode of the awake training of sleep/mnist, with all ten digits. Sleep has its default rule.
extends: _common.yaml
name: sleep-noise
data: {source: mnist, episodes: 1, normalize: unit, train_per_episode: 5000}
model: {hidden: [1200, 1200], dropout: 0.25}
epochs: 2
