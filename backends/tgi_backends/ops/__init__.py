"""The operations that a decoder is made of, as one interface with PyTorch, C++ and Triton kernels."""
