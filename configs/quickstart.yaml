# scikit-learn's 8x8 digits, two classes an episode. With --dataset it is a first try on your own data.
data:
  source: digits
methods: [nice, er, naive, joint]
epochs: 10
memory_per_class: 10
