"""One image through a family's preprocessing and its vision tower."""

from contextlib import nullcontext
from threading import Event
from typing import Any

import torch
from torch import Tensor, nn

from tgi_backends.architectures.parts.vision import Expansion, Inputs
from tgi_backends.architectures.registry import VISION_FAMILIES
from tgi_backends.checkpoints.checkpoint import Checkpoint, Tensors
from tgi_backends.checkpoints.transformers_backend import explained
from tgi_backends.common.errors import RequestError
from tgi_backends.ops.interface import Ops
from tgi_backends.vision.files import as_shown, open_image
from tgi_backends.vision.loading import empty_model, load_processor, read_floats, replace_attribute, tower_tensors


class Abandoned(Exception):
    """Nobody waits for the image any more."""


class Tower:
    """Build it on the one thread that will `encode`, whose priority its own threads inherit. Any may `preprocess`."""

    def __init__(self, checkpoint: Checkpoint, folder: str, ops: Ops[Any, Any], most_pixels: int) -> None:
        """`ops` are the decoder's."""
        assert checkpoint.spec.vision
        self._family = VISION_FAMILIES[checkpoint.spec.vision.model_type]
        self._device, self._dtype, self._most_pixels = ops.device, ops.activation_dtype, most_pixels
        self._stream = torch.cuda.Stream(ops.device) if ops.device.type == "cuda" else None
        self._kernels: Any = nullcontext()
        self._abandoned = Event()
        with explained(checkpoint.origin), self._on_stream():
            self._processor = load_processor(folder)
            self._model = empty_model(checkpoint, self._family, self._dtype)
            tensors = tower_tensors(checkpoint, self._family, self._model)
            if ops.recorder.name.startswith("cpu"):
                from tgi_backends.vision.cpu import Kernels

                self._kernels = Kernels(ops.dtype, ops.recorder.threads)
                tensors = self._kernels.take_linears(self._model, tensors)
            self._load(tensors)

    def check(self, file: bytes) -> None:
        open_image(file, self._most_pixels)

    def preprocess(self, file: bytes) -> tuple[Expansion, Inputs]:
        image = as_shown(open_image(file, self._most_pixels))
        try:
            made = self._processor([[image]], return_tensors="pt", **self._family.preprocessing)
            inputs = {"pixel_values": made} if torch.is_tensor(made) else dict(made)  # Idefics's gives a bare tensor
            return self._family.expand(self._model, inputs), inputs
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            raise RequestError(
                f"This model cannot take an image of {image.width} x {image.height} pixels: {error!s:.200}"
            ) from None

    @torch.inference_mode()
    def encode(self, inputs: Inputs, abandoned: Event) -> Tensor:
        """A row for each of the image's tokens, on the CPU. Raises Abandoned at the next layer once that is set."""
        self._abandoned = abandoned
        with self._on_stream(), self._kernels:
            placed = {key: self._place(value) if torch.is_tensor(value) else value for key, value in inputs.items()}
            features = self._family.encode(self._model, placed)
            features = features if torch.is_tensor(features) else torch.cat(features)
            return features.flatten(0, -2).to("cpu", self._dtype).contiguous()

    def _load(self, tensors: Tensors) -> None:
        model = self._model
        state = {name: self._place(read_floats(tensor)) for name, tensor in tensors.items()}
        model.load_state_dict(state, strict=False, assign=True)
        for name, buffer in list(model.named_buffers()):
            if not buffer.is_meta:
                replace_attribute(model, name, buffer.to(self._device))
        for layers in model.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                layer.register_forward_pre_hook(self._stop_if_abandoned)

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

    def _on_stream(self) -> Any:
        """The decoder's steps do not queue behind the work of another stream."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _stop_if_abandoned(self, *_: object) -> None:
        if self._abandoned.is_set():
            raise Abandoned
