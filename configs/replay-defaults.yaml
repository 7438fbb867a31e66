# The defaults of x-DER, FDR and TAMiL beside their references' values, with a small memory.
data: {source: fashion, episodes: 5, train_per_class: 120, validation_fraction: 0.1, test_per_class: 200}
model: {name: small-cnn, blocks: [[16], [16]], hidden: [200]}
methods: [xder-reference, xder-margin, xder, fdr-reference, fdr, tamil-reference, tamil, er]
seeds: [0, 1, 2]
epochs: 8
lr: 0.01
settings:
  er: {mem_size: 50}
  fdr: {mem_size: 50}
  tamil: {mem_size: 50}
  xder: {mem_size: 50, contrastive_weight: 0}
  fdr-reference: {based_on: fdr, alpha: 1.0}
  tamil-reference: {based_on: tamil, beta: 0.5}
  xder-reference: {based_on: xder, balance_weight: 0}
  xder-margin: {based_on: xder, balance_weight: 0, past_margin: true}
