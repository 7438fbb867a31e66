"""The methods that store no samples, and keep statistics of frozen features instead."""
