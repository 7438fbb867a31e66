# For `sleep-paper transfer`: the best of 20 trials of scripts/sleep_transfer.py, on held-out training images
# with seed 100.
extends: mnist.yaml
name: sleep-transfer
settings:
  sleep: {thresholds: [34.924393, 11.224905, 102.486494], increase: 0.008798, decrease: 0.006321}
