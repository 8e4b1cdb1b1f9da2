"""Chooses and launches the attention kernels of a step."""

from torch import Tensor

from tgi_backends.ops.interface import Heads, KvCache, Step
from tgi_backends.ops.triton.decode_attention import attend_decoding
from tgi_backends.ops.triton.kv_cache import view_cache
from tgi_backends.ops.triton.launch import Gpu
from tgi_backends.ops.triton.prompt_attention import attend_prompts
from tgi_backends.ops.triton.tuning import Tuner
from tgi_backends.ops.triton.workspace import Workspace


class Attention:
    def __init__(self, gpu: Gpu, workspace: Workspace, tuner: Tuner) -> None:
        self._gpu, self._workspace, self._tuner = gpu, workspace, tuner

    def attend(
        self,
        qkv: Tensor,
        step: Step,
        cache: KvCache,
        heads: Heads,
        slopes: Tensor | None,
        window: int | None,
        out: Tensor,
    ) -> None:
        arguments = (qkv, step, view_cache(cache, heads), heads, slopes, window, out, self._gpu)
        if step.decode_count > 0:
            attend_decoding(*arguments)
        if step.decode_count < step.cache_lengths.shape[0]:
            attend_prompts(*arguments)
