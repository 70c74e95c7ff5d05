"""A layer's second block: a dense MLP, or a router and its experts."""
