"""Using a trained model without Avalanche."""
