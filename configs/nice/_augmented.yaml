# NICE from scratch with today's training. Each file's memory_per_class keeps to the bytes of its plain namesake.
methods: [nice]
seeds: [0]
batch_size: 64
lr: 0.1
momentum: 0.9
weight_decay: 0.001
augment: [{name: crop, padding_mode: reflect}, flip]
scheduler: {name: one-cycle, pct_start: 0.2, anneal_strategy: linear}
precision: bfloat16
