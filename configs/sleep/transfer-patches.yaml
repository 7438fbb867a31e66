# For `sleep-paper transfer`: the best of 20 trials of scripts/sleep_transfer.py, on the images of seeds 100-109.
extends: patches.yaml
name: sleep-transfer-patches
settings:
  sleep: {thresholds: 1.40449, increase: 0.006613, decrease: 0.000226}
