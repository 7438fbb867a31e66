"""Avalanche's own baselines, set up for a fair comparison."""
