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
