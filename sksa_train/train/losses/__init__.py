"""The losses, one object each, and the objective that adds them up."""
