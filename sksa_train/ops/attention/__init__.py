"""Attention over spans and selected blocks."""
