"""Rank 0's encoder of images: the thread that runs the vision tower, and what it remembers by content."""

import hashlib
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch

from tgi_backends.architectures.parts.vision import Expansion, Inputs
from tgi_backends.checkpoints.checkpoint import Checkpoint
from tgi_backends.common.errors import RequestError
from tgi_backends.models.layout import EncodedImage
from tgi_backends.ops.interface import Ops
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.planning.memory import PREPROCESSED_BYTES
from tgi_backends.specs.vision import ImageFile

if TYPE_CHECKING:
    from tgi_backends.vision.tower import Tower

Value = TypeVar("Value")

_TEXT_BYTES = 16 << 20
_DECODED_AT_ONCE = 4  # the largest photo takes most of a gigabyte on its way to the tower's size
_NICENESS = 5  # beside streams that fill the cores, encoding gets about a quarter of them


class Encoding(NamedTuple):
    result: Future[EncodedImage]
    abandoned: threading.Event

    def cancel(self) -> None:
        self.abandoned.set()
        self.result.cancel()


class LruCache(Generic[Value]):
    """Bounded in bytes, and safe to call from any thread."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._entries: OrderedDict[bytes, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def pop(self, key: bytes) -> Value | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._size -= size
            return value

    def put(self, key: bytes, value: Value, size: int) -> None:
        with self._lock:
            if size <= self._capacity and key not in self._entries:
                self._entries[key] = value, size
                self._size += size
            while self._size > self._capacity:
                self._size -= self._entries.popitem(last=False)[1][1]


class ImageEncoder:
    """Safe to call from any thread. Raises RequestError for an image that cannot be served."""

    def __init__(self, checkpoint: Checkpoint, kvargs: Kvargs, ops: Ops[Any, Any]) -> None:
        self._most_images = kvargs.max_images
        self._texts = LruCache[str](_TEXT_BYTES)
        self._preprocessed = LruCache[tuple[Expansion, Inputs]](PREPROCESSED_BYTES)  # from `expand` until `encode`
        self._encoded = LruCache[EncodedImage](kvargs.image_cache_size << 20)
        self._decoding = threading.Semaphore(_DECODED_AT_ONCE)
        self._thread = ThreadPoolExecutor(1, "images")
        threads = torch.get_num_threads()
        self._tower = self._thread.submit(_load_tower, checkpoint, kvargs, ops).result()
        torch.set_num_threads(threads)  # each thread has its own number, but the last one set is that of new threads

    def check(self, files: Sequence[bytes | ImageFile]) -> list[ImageFile]:
        """What can be told without decoding. A file that it has returned is not read again."""
        if len(files) > self._most_images:
            raise RequestError(
                f"The request has {len(files)} images, and the limit is {self._most_images}. "
                "Send fewer, or raise --max-images."
            )
        return [file if isinstance(file, ImageFile) else self._check(file) for file in files]

    def expand(self, file: ImageFile) -> str:
        """The text that replaces its placeholder."""
        if text := self._texts.get(file.digest):
            return text
        expansion, inputs = both = self._preprocess(file)
        self._preprocessed.put(file.digest, both, sum(getattr(value, "nbytes", 0) for value in inputs.values()))
        self._texts.put(file.digest, expansion.text, sys.getsizeof(expansion.text))
        return expansion.text

    def encode(self, file: ImageFile) -> Encoding:
        """Returns at once. An image that is remembered does not wait for others."""
        abandoned = threading.Event()
        if image := self._encoded.get(file.digest):
            result: Future[EncodedImage] = Future()
            result.set_result(image)
            return Encoding(result, abandoned)
        held = [file]  # a cancelled call stays in the thread's queue until its turn, and must not keep the file
        result = self._thread.submit(lambda: self._encode(held[0], abandoned))
        result.add_done_callback(lambda _: held.clear())
        return Encoding(result, abandoned)

    def _check(self, file: bytes) -> ImageFile:
        self._tower.check(file)
        return ImageFile(hashlib.sha256(file).digest(), file)

    def _preprocess(self, file: ImageFile) -> tuple[Expansion, Inputs]:
        with self._decoding:
            return self._preprocessed.pop(file.digest) or self._tower.preprocess(file.data)

    def _encode(self, file: ImageFile, abandoned: threading.Event) -> EncodedImage:
        if image := self._encoded.get(file.digest):
            return image
        expansion, inputs = self._preprocess(file)
        image = EncodedImage(file.digest, self._tower.encode(inputs, abandoned), expansion.grid, expansion.padding)
        self._encoded.put(file.digest, image, image.features.nbytes)
        return image


def _load_tower(checkpoint: Checkpoint, kvargs: Kvargs, ops: Ops[Any, Any]) -> "Tower":
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from tgi_backends.vision.tower import Tower

    if ops.device.type == "cpu":
        torch.set_num_threads(max(ops.recorder.threads, torch.get_num_threads()))
        if sys.platform == "linux":  # elsewhere it would be the whole process's
            os.nice(_NICENESS)
    return Tower(checkpoint, kvargs.weight_dir, ops, kvargs.max_image_pixels)
