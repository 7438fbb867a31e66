"""The methods as Avalanche strategies and plugins, with their base and checkpoints."""
