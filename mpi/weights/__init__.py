"""Weights on disk: finding them, loading them, and saving what was tuned."""
