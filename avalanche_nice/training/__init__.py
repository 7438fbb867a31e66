"""Training without Avalanche: cached batches, CUDA-graph steps, checks and atomic files."""
