# What each part of cifar10-augmented is worth, in a short run that is scored on held-out training images.
extends: cifar10-augmented.yaml
data: {train_per_class: 1000, validation_fraction: 0.1}
epochs: 20
methods: [nice, no-turns, no-crops-or-flips, constant-rate, no-logits-across, first-column-only]
settings:
  no-turns: {based_on: no-logits-across, turns: false}
  no-crops-or-flips: {based_on: nice, augment: []}
  constant-rate: {based_on: nice, scheduler: null, lr: 0.02}
  no-logits-across: {based_on: nice, detector_options: {logit_weight: null}}
  first-column-only: {based_on: no-logits-across, detector_options: {first_episode_only: true}}
