"""Kernels, in the kernel language: the loop nest, the matrix product, a transpose, the launcher."""
