"""Hugging Face folders and hub names as sources of models, and exports as such folders."""
