"""Selection and attention for a decoding step, where each sequence has one query."""
