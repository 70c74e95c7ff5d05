"""What a launch settles before its first step: its ranks, kernels, data, tokenizer and first weights."""
