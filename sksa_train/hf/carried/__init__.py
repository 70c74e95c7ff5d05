"""What goes from a source into every checkpoint and export besides the weights."""
