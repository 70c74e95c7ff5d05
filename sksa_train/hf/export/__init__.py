"""Writing a model as a Hugging Face folder, and checking the result."""
