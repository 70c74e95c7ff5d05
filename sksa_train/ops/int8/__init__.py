"""W8A8 inference."""
