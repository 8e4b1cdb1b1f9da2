"""Programs for the CUDA path: compile its kernels without a card, and time them on one."""
