"""Requests that wait for their images, each of which is encoded once however many wait for it."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from tgi_backends.engine.generation import Generation
from tgi_backends.models.images import Encoding, ImageEncoder
from tgi_backends.models.layout import EncodedImage


class ImageQueue:
    """Runs on the engine's thread, to which `later` hands a call from any other.

    `done` gets each generation with its images, once all are encoded, or else with the one that failed.
    """

    def __init__(
        self,
        later: Callable[[Callable[[], object]], None],
        done: Callable[[Generation, list[Future[EncodedImage]]], None],
    ) -> None:
        self._later, self._done = later, done
        self._waiting: dict[int, tuple[Generation, list[bytes]]] = {}  # with the digests of its images
        self._encodings: dict[bytes, Encoding] = {}
        self._users: Counter[bytes] = Counter()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, generation: Generation, encoder: ImageEncoder) -> None:
        request_id, files = generation.request.id, generation.image_files
        self._waiting[request_id] = generation, [file.digest for file in files]
        for file in files:
            if file.digest not in self._encodings:
                self._encodings[file.digest] = encoder.encode(file)
            self._users[file.digest] += 1
            result = self._encodings[file.digest].result
            result.add_done_callback(lambda _: self._later(partial(self._hand_on, request_id)))

    def remove(self, request_id: int) -> None:
        _, digests = self._waiting.pop(request_id, (None, []))
        for digest in digests:
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
                self._encodings.pop(digest).cancel()

    def clear(self) -> None:
        for request_id in list(self._waiting):
            self.remove(request_id)

    def _hand_on(self, request_id: int) -> None:
        if request_id not in self._waiting:
            return
        generation, digests = self._waiting[request_id]
        results = [self._encodings[digest].result for digest in digests]
        finished = [result for result in results if result.done()]
        failed = [result for result in finished if result.exception()]
        if failed or len(finished) == len(results):
            self.remove(request_id)
            self._done(generation, failed or results)
