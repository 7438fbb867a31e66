# Table 1 of the paper, on ResNet-50 embeddings. The table lists learning rates of 0.1 and 0.01; this uses
# the first. Add `--set data.options.device=cuda` to embed the images on a GPU.
extends: _common.yaml
name: sleep-cub200
data: {source: cub200, episodes: 2, normalize: none}
model: {hidden: [350, 300], dropout: 0.25}
epochs: 50
settings:
  sleep:
    steps: 5000
    stimulus: mean
    input_rate: 32
    thresholds: 1
    scales: 1
    increase: 0.01
    decrease: 0.001
