"""The command line. It starts without PyTorch, so that `--help` is instant."""
