# Untuned settings for a first look at new data: avalanche-nice compare own-data --dataset PATH
methods: [nice, er, naive, joint]
lr: 0.01
memory_per_class: 50
