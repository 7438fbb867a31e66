"""The analyses and experiments of the two papers."""
