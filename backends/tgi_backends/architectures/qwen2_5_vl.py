"""Qwen2.5-VL, which for still images differs from Qwen2-VL only inside its vision tower."""

from dataclasses import replace

from tgi_backends.architectures import qwen2_vl

FAMILY = replace(qwen2_vl.FAMILY, class_prefix="Qwen2_5_VL")
