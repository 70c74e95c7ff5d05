"""Top-k selection by index score."""
