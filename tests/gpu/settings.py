"""What the engine's tests run on: a GPU if there is one, and otherwise Triton's interpreter."""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
TRITON = {
    "device": DEVICE.type,
    "kernels": "triton",
    "data_type": "float32",
    "max_total_token_num": 4096,
    "max_seq_length": 512,
    "max_step_tokens": 512,
    "cuda_graphs": (1, 4, 16) if ON_GPU else (2,),
    "overlap": True,
}
