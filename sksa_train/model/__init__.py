"""The decoder's mathematics. It is handed its linear layers and its view of the sequence."""
