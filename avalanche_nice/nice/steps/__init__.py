"""The two ways to train the learners, and what holds the other neurons still meanwhile."""
