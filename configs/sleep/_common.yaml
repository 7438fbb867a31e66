# Awake training as in the authors' code. `naive` is the same network without sleep.
methods: [sleep, naive]
seeds: [0, 1, 2, 3, 4]
model: {name: sleep-mlp}
loss: rectified-error
lr: 0.1
momentum: 0.5
batch_size: 100
