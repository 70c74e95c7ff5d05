"""Tile plans: which blocks of keys each tile of rows reads."""
