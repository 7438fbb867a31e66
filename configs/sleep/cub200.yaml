# Table 1 of the paper, on ResNet-50 embeddings. The paper lowers the learning rate to 0.01 for the second
# episode; here one rate serves both. Add `--set data.options.device=cuda` to embed the images on a GPU.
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
