"""The key patterns, one file each. A pattern says which keys a text row reads, and attends to them."""
