"""The indexer's KL loss and its gradients."""
