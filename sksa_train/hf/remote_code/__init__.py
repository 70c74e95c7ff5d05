"""The `transformers` classes that an export carries, and the copying of them with all that they import."""
