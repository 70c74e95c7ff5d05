"""Tensors in, tensors out: sparse attention, top-k selection and the indexer's KL loss."""

from sksa_train.ops.packed import dsa_indexer, dsa_kl_loss, sparse_attention

__all__ = ["dsa_indexer", "dsa_kl_loss", "sparse_attention"]
