"""SmolVLM 2, which is Idefics 3 under another name."""

from dataclasses import replace

from tgi_backends.architectures import idefics3

FAMILY = replace(idefics3.FAMILY, class_prefix="SmolVLM")
