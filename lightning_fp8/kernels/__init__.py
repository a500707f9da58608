"""Tensors in, tensors out: Triton kernels, cuBLAS products and their PyTorch twins."""
