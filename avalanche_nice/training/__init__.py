"""What all strategies share: cached batches, CUDA-graph steps, checkpoints and metrics."""
