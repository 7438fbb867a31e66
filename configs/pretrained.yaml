# NICE and the peers on a frozen backbone, whose vectors are computed once for all methods and seeds.
# To stay within minutes on a CPU, it takes a fifth of the training images, at half the backbone's own size.
data:
  source: cifar100
  backbone: facebook/dinov2-small
  image_size: 112
  train_per_class: 100
  test_per_class: 30
  episodes: 10
  class_order: shuffled
model: {name: mlp, hidden: []}
methods: [nice, ncm, slda, fecam, ranpac]
seeds: [0, 1, 2]
# Each peer has its best settings on held-out training images; see docs/results.md. NICE has its defaults.
settings:
  ncm: {normalize: false}
  slda: {shrinkage: 0.03}
  fecam: {tukey: false, shrink1: 2, shrink2: 2}
  ranpac: {ridge: 0.1}
# For other data or another backbone: avalanche-nice tune pretrained ...
search:
  ncm: {normalize: [false, true]}
  slda: {shrinkage: [0.01, 0.03, 0.1, 0.3, 0.6], normalize: [false, true]}
  fecam: {tukey: [false, true], shrink1: [0.5, 1, 2, 10], shrink2: [0, 2]}
  ranpac: {ridge: [0.03, 0.1, 0.3, 1]}
