"""Text to tokens, mixtures and packing."""
