# Each seed is one trial with images of its own. The four images are both the training and the test data.
extends: _common.yaml
name: sleep-patches
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26,
  27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52,
  53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77, 78,
  79, 80, 81, 82, 83, 84, 85, 86, 87, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97, 98, 99]
# The images of the authors' code. The paper's are 10x10 with 25 pixels on, and not forgotten at this overlap.
data: {source: patches, episodes: 2, normalize: none, options: {overlap: 15, side: 11, pixels_on: 20}}
model: {hidden: [], dropout: 0}
loss: cross-entropy
batch_size: 2
epochs: 4
settings:
  sleep:
    steps: 30000
    stimulus: mean
    input_rate: 64
    thresholds: 1.045
    scales: 4.25
    increase: 0.0035
    decrease: 0.0002
