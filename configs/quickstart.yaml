# scikit-learn's 8x8 digits, two classes an episode.
data:
  source: digits
methods: [nice, er, naive, joint]
epochs: 10
memory_per_class: 10
# Each rate is the best of 0.003, 0.01 and 0.03 on a fifth of the training digits (seed 0, budget x1).
# Sleep, x-DER, FDR, TAMiL and naive were not tuned.
lr: 0.01
settings:
  nice: {lr: 0.03}
  nice-logistic: {lr: 0.03}
  gdumb: {lr: 0.03, epochs: 128}
  icarl: {lr: 0.003}
