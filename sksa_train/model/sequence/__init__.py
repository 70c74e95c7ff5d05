"""Which rows of which documents are here, and where the keys that they read are kept."""
