"""NICE without Avalanche. Start at `learner.py`."""
