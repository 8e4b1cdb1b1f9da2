"""Programs for the CUDA path: compile its kernels without a GPU, and time them on one."""
