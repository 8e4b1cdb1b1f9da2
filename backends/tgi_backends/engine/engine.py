"""The engine as other threads see it: add requests, cancel them, take their output."""

import queue
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from loguru import logger

from tgi_backends.engine.adapters import AdapterControl
from tgi_backends.engine.admission import sequence_for_embedding, sequence_for_request
from tgi_backends.engine.generation import Generation
from tgi_backends.engine.grammars import GrammarQueue
from tgi_backends.engine.images import ImageQueue
from tgi_backends.engine.loop import StepLoop
from tgi_backends.engine.mailbox import Mailbox
from tgi_backends.engine.requests import EngineStats, EngineStopped, Finish, Output, Request, RequestError, StepTime
from tgi_backends.engine.speculation.loading import load_proposer
from tgi_backends.layers.activity import ACTIVITY
from tgi_backends.models.images import ImageEncoder
from tgi_backends.models.layout import EncodedImage
from tgi_backends.models.tppart import TpPartModel
from tgi_backends.specs.vision import ImageFile, VisionSpec
from tgi_backends.text.tokenizer import Tokenizer

_PAUSED_POLL = 0.01  # seconds between looks at whether a slow reader has caught up


@dataclass(frozen=True)
class EngineInfo:
    dtype: str
    device_type: str
    kernels: str
    task: str
    vocab_size: int
    capacity: int  # the tokens that the KV cache can stand for: more than its slots if it is compressed
    max_seq_length: int
    speculate: int
    adapter_ids: tuple[str, ...] = ()
    model_path: str = ""
    kernel_fallbacks: tuple[tuple[str, str], ...] = ()  # each kernel that failed, and what runs instead
    loads_adapters: bool = False  # more than `adapter_ids`, while it runs
    vision: VisionSpec | None = None  # if it takes images


class Engine:
    """Runs rank 0's model on a thread of its own. Every method is safe to call from any thread."""

    def __init__(self, model: TpPartModel, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.failure: BaseException | None = None
        self.info = _describe(model)
        self._model = model
        self._mailbox = Mailbox()
        self._loop = StepLoop(model, tokenizer.eos_ids, self._mailbox, load_proposer(model))
        self.adapters = AdapterControl(model, self._loop, self._between_steps)
        self._grammars = GrammarQueue(tokenizer, self.info.vocab_size, self._on_compiled)
        self._commands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._images = ImageQueue(self._commands.put, self._start_encoded)
        self._stopped: Future[Any] = Future()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def check(self, request: Request) -> None:
        """Raise RequestError if the request cannot be served. Unlike `add`, this waits for its grammar to compile."""
        sequence_for_request(self._model, request)
        self.check_images(request.images)
        if request.sampling.grammar:
            self._grammars.check(request.sampling.grammar)

    def require_running(self) -> None:
        if self._stopped.done():
            raise EngineStopped(self._why_stopped())

    def check_images(self, files: Sequence[bytes | ImageFile]) -> list[ImageFile]:
        """Requests that share the result are added without hashing the files again."""
        return self._encoder.check(files) if files else []

    def expand_images(self, files: Sequence[bytes]) -> list[str]:
        """The text that replaces each image's placeholder. This waits for those that are new to be decoded."""
        return [self._encoder.expand(file) for file in self.check_images(files)]

    def add(self, request: Request) -> None:
        """Its grammar compiles first, and then its images are encoded. Both happen on other threads."""
        generation = self._generation(request)
        generation.image_files = self.check_images(request.images)
        if not self._mailbox.open(request.id):
            raise RequestError(f"The request id {request.id} is in use. Choose another.")
        if self._stopped.done():
            self._fail_all()
        elif request.sampling.grammar:
            self._grammars.add(generation)
        else:
            self._commands.put(partial(self._start, generation))

    def refuse(self, request_id: int, finish: Finish) -> None:
        """End a request that could not be added, so that the thread which takes output hears of it."""
        self._mailbox.open(request_id)
        self._mailbox.post({request_id: Output(finish=finish)})

    def cancel(self, request_id: int) -> None:
        self._grammars.cancel(request_id)
        self._mailbox.close(request_id)
        self._commands.put(partial(self._remove, request_id))

    def take(
        self, ids: Collection[int], timeout: float, max_tokens: int | None = None, gather: float = 0.0
    ) -> dict[int, Output]:
        """Wait for output from any of `ids`, and give all that is ready. Taking its finish closes a request.

        For the first `gather` seconds of `timeout`, a token ends the wait only if it is a request's first or last, or
        if another request has arrived, for which the reader must make room. `ids` may change during the wait.
        """
        return self._mailbox.take(ids, timeout, max_tokens, gather)

    def take_urgent(self, ids: Collection[int], timeout: float) -> dict[int, Output]:
        """As `take`, but only from requests that have a first or last token, or so many that they would soon pause."""
        return self._mailbox.take_urgent(ids, timeout)

    def embed(self, inputs: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """The hidden state of each input's last token, after the final norm."""
        sequences = [sequence_for_embedding(self._model, object(), tokens) for tokens in inputs]
        results: list[Future[np.ndarray]] = [Future() for _ in sequences]
        self._commands.put(lambda: list(map(self._loop.add_embedding, sequences, results)))
        return [self._wait_for(result) for result in results]

    def stats(self) -> EngineStats:
        scheduler, pool = self._loop.scheduler, self._loop.scheduler.pool
        size, available, cached = pool.size, pool.available, pool.cache.evictable_size
        if (windows := pool.windows) and windows.available / windows.size < available / size:  # the fuller one counts
            size, available, cached = windows.size, windows.available, windows.idle
        return EngineStats(
            waiting=len(scheduler.waiting) + len(self._grammars) + len(self._images),
            running=len(scheduler.running),
            slots_in_use=max(size - available, 0),
            slots_cached=cached,
            slots=size,
            **asdict(self._loop.counts),
        )

    def take_step_times(self) -> list[StepTime]:
        """The timings of the steps since the last call. If those are very many, only the latest are kept."""
        return self._loop.step_times.take()

    def close(self) -> None:
        self._grammars.close()
        self._commands.put(None)
        self._thread.join()

    @property
    def _encoder(self) -> ImageEncoder:
        if not self._model.image_encoder:
            raise RequestError(self._model.no_images)
        return self._model.image_encoder

    def _generation(self, request: Request, images: Sequence[EncodedImage] = ()) -> Generation:
        sequence = sequence_for_request(self._model, request, images)
        return Generation(request, sequence, self.tokenizer)

    def _between_steps(self, work: Callable[[], Any]) -> Any:
        result: Future[Any] = Future()
        self._commands.put(lambda: result.set_result(work()))
        return self._wait_for(result)

    def _wait_for(self, result: Future[Any]) -> Any:
        wait([result, self._stopped], return_when="FIRST_COMPLETED")
        if not result.done():
            raise EngineStopped(self._why_stopped())
        return result.result()

    def _on_compiled(self, generation: Generation) -> None:
        self._commands.put(partial(self._start_compiled, generation))

    def _start_compiled(self, generation: Generation) -> None:
        if not self._grammars.claim(generation):
            return
        request_id = generation.request.id
        if generation.error:
            self._mailbox.post({request_id: Output(finish=generation.fail(generation.error, invalid=True))})
        else:
            self._start(generation)

    def _start(self, generation: Generation) -> None:
        if generation.image_files:
            self._images.add(generation, self._encoder)
        else:
            self._loop.add(generation)

    def _start_encoded(self, waiting: Generation, results: list[Future[EncodedImage]]) -> None:
        try:
            generation = self._generation(waiting.request, [result.result() for result in results])
        except Exception as error:  # whatever went wrong, it is this request's alone
            if not (invalid := isinstance(error, RequestError)):
                logger.opt(exception=error).error("Encoding an image failed")
            message = str(error) if invalid else f"An image could not be encoded: {type(error).__name__}: {error}"
            self._mailbox.post({waiting.request.id: Output(finish=waiting.fail(message, invalid))})
            return
        generation.matcher, generation.arrived_at = waiting.matcher, waiting.arrived_at
        self._loop.add(generation)

    def _remove(self, request_id: int) -> None:
        self._images.remove(request_id)
        self._loop.remove(request_id)

    def _run(self) -> None:
        try:
            device = self._model.runner.decoder.ops.device
            if device.type == "cuda":
                torch.cuda.set_device(device)
            else:
                ACTIVITY.count_this_threads_time()
            with torch.inference_mode():
                busy = False
                while self._run_commands(wait_for_one=not busy):
                    busy = self._loop.step()
                    ACTIVITY.steps += 1
        except BaseException as error:
            logger.opt(exception=error).error("A step failed")
            self.failure = error
        self._images.clear()
        self._stopped.set_result(None)
        self._fail_all()

    def _run_commands(self, wait_for_one: bool) -> bool:
        """Run what other threads have asked for. Returns False once the engine is closed."""
        while wait_for_one or not self._commands.empty():
            ACTIVITY.idle = True
            try:
                command = self._commands.get(timeout=_PAUSED_POLL if self._loop.has_paused else None)
            except queue.Empty:
                break
            finally:
                ACTIVITY.idle = False
            if command is None:
                return False
            command()
            wait_for_one = False
        return True

    def _fail_all(self) -> None:
        finish = Finish("error", self._why_stopped(), 0)
        self._mailbox.post({request_id: Output(finish=finish) for request_id in self._mailbox.open_ids()})

    def _why_stopped(self) -> str:
        return f"The engine has stopped: {self.failure or 'the server is shutting down'}"


def _describe(model: TpPartModel) -> EngineInfo:
    spec, limits, ops = model.spec, model.limits, model.runner.decoder.ops
    tokens_per_slot = spec.longest_sequence / spec.max_positions
    return EngineInfo(
        dtype=str(ops.dtype),
        device_type=ops.device.type,
        kernels=ops.name,
        task="text2text" if spec.encoder else spec.task,
        vocab_size=spec.vocab_size,
        capacity=max(int(limits.slots * tokens_per_slot), limits.max_seq_length),
        max_seq_length=limits.max_seq_length,
        speculate=model.kvargs.speculate,
        adapter_ids=model.adapter_ids,
        model_path=model.kvargs.weight_dir,
        kernel_fallbacks=tuple(ops.fallbacks.items()),
        loads_adapters=bool(model.loaded_adapters),
        vision=spec.vision,
    )
