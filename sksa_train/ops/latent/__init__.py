"""Kernels for one wide key that all heads share, as in absorbed MLA. Their twins are in `attention` and `kl`."""
