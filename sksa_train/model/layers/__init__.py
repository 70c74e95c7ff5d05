"""The linear layers, embeddings and norms that blocks are built from, and the factory that makes them."""
