"""Doing runs, and keeping what they give."""
