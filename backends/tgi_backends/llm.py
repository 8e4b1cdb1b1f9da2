"""Generating from Python, with no server: the engine that a shard runs, given many prompts at once."""

import gc
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch
from loguru import logger
from tqdm.auto import tqdm

from tgi_backends.checkpoints.checkpoint import read_settings
from tgi_backends.checkpoints.layout import find_gguf
from tgi_backends.common.errors import LoadError, RequestError
from tgi_backends.engine.engine import Engine
from tgi_backends.engine.rank import Rank
from tgi_backends.engine.requests import EngineStopped, FinishReason, Output, Request, Token
from tgi_backends.engine.workers import worker_ranks
from tgi_backends.hub.draft import locate_draft
from tgi_backends.hub.locate import locate_model
from tgi_backends.models.families import load_model
from tgi_backends.options.kvargs import Kvargs
from tgi_backends.options.sampling import SamplingParams
from tgi_backends.specs.vision import VisionSpec
from tgi_backends.text.chat import Chat, Message, TemplateError, load_chat
from tgi_backends.text.images import expand_prompt, plain_prompt, read_data_url
from tgi_backends.text.tokenizer import load_tokenizer

Prompt = str | Sequence[int]
Files = tuple[bytes, ...]
Params = SamplingParams | Sequence[SamplingParams] | None

# `LLM` places the ranks itself, and does not call `forward`.
_NOT_OPTIONS = {"weight_dir", "tp_rank", "nnodes", "master_addr", "master_port", "return_all_prompt_logprobs"}
_MOST_OPEN = 1024  # requests in the engine: enough to fill its steps, whose planning looks at each that waits
_POLL_SECONDS = 0.1


@dataclass
class Completion:
    """What was generated for one prompt."""

    prompt_ids: list[int]
    text: str = ""  # without special tokens; a stop string is kept at its end
    finish_reason: FinishReason | None = None
    tokens: list[Token] = field(default_factory=list, repr=False)  # each with `id`, `logprob`, `text` and `top`
    prompt_tokens: list[Token] | None = field(default=None, repr=False)  # with `prompt_logprobs`
    seed: int | None = None  # if it was sampled
    error: str | None = None  # if `finish_reason` is "error"

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def _extend(self, output: Output) -> None:
        self.tokens += output.tokens
        self.prompt_tokens = self.prompt_tokens or output.prompt_tokens
        if finish := output.finish:
            self.finish_reason, self.seed = finish.reason, finish.seed
            self.text, self.error = ("", finish.text) if finish.reason == "error" else (finish.text, None)


class LLM:
    """Loads a Hub repository, a folder or a GGUF file. Other keywords are kvargs, such as `data_type` or `world_size`.

    Raises LoadError if the model cannot be loaded. It is unloaded by `close`, by leaving a `with` block, or at exit.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        revision: str | None = None,
        tokenizer_config_path: str | Path | None = None,
        **kvargs: Any,
    ) -> None:
        _check_names(kvargs)
        kvargs = {"max_seq_length": None, **kvargs}
        # A bad option is reported before a long download.
        given = Kvargs.parse(kvargs | {"weight_dir": model or "."})
        self._path = locate_model(
            str(model),
            revision,
            trust_remote_code=given.trust_remote_code,
            with_base=True,
            report=lambda line: logger.info("{}", line),
        )
        if not find_gguf(self._path):
            read_settings(self._path)  # a folder that is no model is named as such, not as one with no tokenizer
        if draft := given.draft_model:
            kvargs["draft_model"] = locate_draft(draft, None, lambda line: logger.info("{}", line))
        self.tokenizer = load_tokenizer(self._path, config_path=tokenizer_config_path)
        self._config_path = tokenizer_config_path
        self._ids = itertools.count()
        with ExitStack() as stack:
            loaded = load_model(stack.enter_context(worker_ranks(Kvargs.parse(kvargs | {"weight_dir": self._path}))))
            self._engine: Engine | None = Engine(loaded, self.tokenizer)
            self._vision: VisionSpec | None = loaded.spec.vision
            self._no_images = loaded.no_images
            stack.callback(Rank(loaded, self._engine).close)
            self._stop = weakref.finalize(self, stack.pop_all().close)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        images: Any = None,
        adapter_id: str | None = None,
        use_tqdm: bool = True,
    ) -> list[Completion]:
        """Continue each prompt, which is a text or token ids. `sampling_params` is one for all, or one for each.

        `images` has an entry for each prompt, or is the only one's: a file's bytes, a PIL image or a list of them.
        They go where a text has the model's placeholder, or else before it.

        A prompt that cannot be served raises RequestError before any is started. One that fails later ends alone,
        with its `error` set. Ctrl-C cancels them all, and leaves the model ready for more.
        """
        listed = _as_list(prompts, "prompts")
        if listed and isinstance(listed[0], Integral):
            listed = [listed]
        encoded = []
        for index, (prompt, own) in enumerate(zip(listed, _images_for_each(images, len(listed)), strict=True)):
            with _naming(f"Prompt {index}"):
                files = self._files(own)
                encoded.append((self._encode(prompt, files), files))
        return self._complete(encoded, sampling_params, adapter_id, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Iterable[Sequence[Message]],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter_id: str | None = None,
        use_tqdm: bool = True,
    ) -> list[Completion]:
        """As `generate`, for one conversation or many. Each is a list of messages with a `role` and a `content`."""
        variables = chat_template_kwargs or {}
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise RequestError(f"`chat_template_kwargs` must map names to values. Given: {variables!r:.100}")
        conversations = _as_list(messages, "messages")
        if conversations and isinstance(conversations[0], Mapping):
            conversations = [conversations]
        encoded = []
        for index, conversation in enumerate(conversations):
            with _naming(f"Conversation {index}"):
                images: list[Any] = []
                turns = [_read_message(message, images) for message in _as_list(conversation, "a conversation")]
                files, prompt = self._files(images), self._chat.render(turns, **variables)
                if files and self._vision:
                    prompt = expand_prompt(prompt, self._running.expand_images(files), self._vision)
                encoded.append((prompt.ids, files))
        return self._complete(encoded, sampling_params, adapter_id, use_tqdm)

    def close(self) -> None:
        """Stop the engine and any other ranks, and give the model's memory back."""
        self._engine = None
        self._stop()
        gc.collect()
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _chat(self) -> Chat:
        return load_chat(self._path, self.tokenizer, config_path=self._config_path, vision=self._vision)

    @property
    def _running(self) -> Engine:
        if self._engine is None:
            raise EngineStopped("This LLM is closed. Create another.")
        return self._engine

    def _files(self, images: list[Any]) -> Files:
        if not images:
            return ()
        if not self._vision:
            raise RequestError(self._no_images)
        from tgi_backends.vision.files import as_file

        return tuple(map(as_file, images))

    def _encode(self, prompt: Any, files: Files) -> list[int]:
        if isinstance(prompt, str) and files and (vision := self._vision):
            if vision.placeholder not in prompt:
                prompt = (vision.marker or vision.placeholder) * len(files) + prompt
            return expand_prompt(plain_prompt(self.tokenizer, prompt), self._running.expand_images(files), vision).ids
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        ids = _as_list(prompt, "a prompt")
        if not all(isinstance(token, Integral) for token in ids):
            raise RequestError(f"Give a text or token ids, or call `chat` for messages. Given: {prompt!r:.100}")
        return list(map(int, ids))

    def _complete(
        self, prompts: list[tuple[list[int], Files]], params: Params, adapter_id: str | None, use_tqdm: bool
    ) -> list[Completion]:
        engine = self._running
        if not isinstance(adapter_id, str | None):
            raise RequestError(f"`adapter_id` must be the name of one adapter, as text. Given: {adapter_id!r:.100}")
        requests = [
            Request(next(self._ids), tuple(prompt), sampling, adapter_id=adapter_id, images=files)
            for (prompt, files), sampling in zip(prompts, _params_for_each(params, len(prompts)), strict=True)
        ]
        for index, request in enumerate(requests):
            with _naming(f"Prompt {index}"):
                engine.check(request)
        completions = {request.id: Completion(list(request.prompt_ids)) for request in requests}
        progress = tqdm(total=len(requests), unit="prompt", miniters=0, smoothing=0, disable=not use_tqdm)
        with progress:
            _run(engine, requests, completions, progress)
        if errors := [(index, one.error) for index, one in enumerate(completions.values()) if one.error]:
            logger.warning("{} of the prompts failed, the first being prompt {}: {}", len(errors), *errors[0])
        return list(completions.values())


def _run(engine: Engine, requests: list[Request], completions: dict[int, Completion], progress: tqdm) -> None:
    unsent, generated = iter(requests), 0
    open_ids: set[int] = set()
    try:
        while True:
            for request in itertools.islice(unsent, _MOST_OPEN - len(open_ids)):
                open_ids.add(request.id)
                engine.add(request)
            if not open_ids:
                return
            # Gathering leaves the interpreter to the engine's thread between a request's first and last token.
            outputs = engine.take(open_ids, _POLL_SECONDS, gather=_POLL_SECONDS)
            engine.require_running()
            for request_id, output in outputs.items():
                completions[request_id]._extend(output)
                generated += len(output.tokens)
            finished = {request_id for request_id, output in outputs.items() if output.finish}
            open_ids -= finished
            progress.set_postfix_str(f"{generated} tokens", refresh=False)
            progress.update(len(finished))
    finally:
        for request_id in open_ids:
            engine.cancel(request_id)


def _check_names(kvargs: Mapping[str, Any]) -> None:
    """A model ignores unknown kvargs, as LightLLM's do, but a mistyped keyword should not pass."""
    known = sorted({each.name for each in fields(Kvargs)} - _NOT_OPTIONS - {"may_draft"})
    for name in kvargs:
        if name not in known:
            close = get_close_matches(name, known, 1)
            advice = f"Did you mean `{close[0]}`?" if close else f"The options are {', '.join(known)}."
            raise LoadError(f"LLM has no option `{name}`. {advice}")


def _params_for_each(params: Any, count: int) -> list[SamplingParams]:
    each = (
        list(params) if isinstance(params, list | tuple) else [SamplingParams() if params is None else params] * count
    )
    if len(each) != count or not all(isinstance(one, SamplingParams) for one in each):
        raise RequestError(f"`sampling_params` must be a SamplingParams, or a list of one for each of {count} prompts.")
    return each


def _images_for_each(images: Any, count: int) -> list[list[Any]]:
    def listed(entry: Any) -> list[Any]:
        return list(entry) if isinstance(entry, list | tuple) else [] if entry is None else [entry]

    each = list(map(listed, listed(images)))
    if count == 1 or not each:
        return [list(itertools.chain(*each))] * count
    if len(each) != count:
        raise RequestError(f"`images` must have an entry for each of {count} prompts, which may be None or a list.")
    return each


def _as_list(items: Any, what: str) -> list[Any]:
    """A text or a mapping is one item. Arrays and tensors are lists."""
    if isinstance(items, str | bytes | Mapping):
        return [items]
    if not isinstance(items, Iterable):
        raise RequestError(f"Expected a list for {what}. Given: {items!r:.100}")
    return items.tolist() if hasattr(items, "tolist") else list(items)


def _read_message(message: Any, images: list[Any]) -> Message:
    """Its images are appended to `images`."""
    match message:
        case {"role": str(), "content": list(parts)}:
            parts = [_read_part(part, images) for part in parts]
            has_image = any(part["type"] == "image" for part in parts)
            return {**message, "content": parts if has_image else "".join(part["text"] for part in parts)}
        case {"role": str(), "content": str()} | {"role": "assistant", "tool_calls": [_, *_]}:
            return message
    raise RequestError(f'A message is a dict like {{"role": "user", "content": "text"}}. Given: {message!r:.100}')


def _read_part(part: Any, images: list[Any]) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image", "image": image}:
            images.append(image)
            return {"type": "image"}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)} if file := read_data_url(url):
            images.append(file)
            return {"type": "image"}
    raise RequestError(
        'A part is {"type": "text", "text": ...}, {"type": "image", "image": ...}, or an "image_url" with a `data:` '
        f"URL. Given: {part!r:.100}"
    )


@contextmanager
def _naming(culprit: str) -> Iterator[None]:
    try:
        yield
    except (RequestError, TemplateError) as error:
        raise RequestError(f"{culprit}: {error}") from None
