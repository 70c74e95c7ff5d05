"""The stored format: writing, finding and reading complete checkpoints."""
