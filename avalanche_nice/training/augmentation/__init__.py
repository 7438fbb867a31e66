"""Augmenting whole batches on their device, with a draw of its own for each image."""
