"""The two papers' figures and analyses."""
