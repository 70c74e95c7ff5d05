"""One module per command, with a function of the same name. Each imports what it needs when it runs."""
