"""The kernels for CUDA GPUs of compute capability 7.5 and later, filed by operation.

They keep three rules. Whatever changes from step to step (counts, and the addresses of index tensors) is listed in
`do_not_specialize`, so nothing is compiled after warm-up. No launch depends on a tensor's contents, so a CUDA graph
stays right as lengths grow. Token and slot numbers become 64-bit before they are multiplied by a stride.
"""

from tgi_backends.ops.triton.ops import TritonOps

__all__ = ["TritonOps"]
