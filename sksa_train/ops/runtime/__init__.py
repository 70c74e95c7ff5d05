"""What all operators share: the backend, launching, tuning, fusion and the self-check."""
