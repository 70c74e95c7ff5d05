"""The model's views of a server's batch, whose earlier keys lie in pages. They need only PyTorch."""
