"""The CPU kernels, one at a time, beside PyTorch's own."""
