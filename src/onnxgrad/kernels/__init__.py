"""Kernels, in the kernel language: the fused loop nest, the matrix product, and the launcher."""
