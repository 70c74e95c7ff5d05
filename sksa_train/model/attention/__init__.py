"""A layer's attention: a projection, a key pattern and perhaps an indexer, which `block` composes."""
