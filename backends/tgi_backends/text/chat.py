"""From messages to a prompt."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from tgi_backends.checkpoints.layout import find_gguf
from tgi_backends.checkpoints.sources.gguf_file import read_gguf_part
from tgi_backends.common.errors import LoadError
from tgi_backends.common.files import as_path, is_present, read_bytes, read_json, read_text
from tgi_backends.common.settings import Settings, folder_settings
from tgi_backends.specs.vision import VisionSpec
from tgi_backends.text.controls import Controls, unmarked
from tgi_backends.text.template import compile_template
from tgi_backends.text.tokenizer import Tokenizer
from tgi_backends.text.vocabulary import Span, Vocabulary

Message = Mapping[str, Any]
NULL = object()  # a message's field that the template must see as none. One that is None is left out

_GGUF_KEY = "tokenizer.chat_template"
_BAICHUAN_ROLE_IDS = {"user": 195, "assistant": 196}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# In these roles' messages, tags such as <tool_call> and <think> stay single tokens: a system prompt explains them, and
# an assistant message repeats what the model wrote.
_ROLES_WITH_TAGS = ("system", "developer", "assistant")
_PROBE = "ProbeContent"


class TemplateError(ValueError):
    """These messages cannot be made into a prompt for this model."""


class Prompt:
    """`ids` are computed when read, so that a text that is far too long can be refused before that."""

    def __init__(
        self,
        marked: str,
        encode: Callable[[str], list[int]],
        locate: Callable[[str], list[Span]] | None = None,
        turns: Sequence[tuple[list[int], str]] = (),
        around: Vocabulary | None = None,
    ) -> None:
        """`marked` is the text with the marks that controls.py puts inside control tokens that the client typed.

        `turns` is for a model with no template: each message's text, after the ids that open its role's turn.
        `around` has the special tokens to put before and after the text.
        """
        self.text = unmarked(marked)
        self.marked = marked
        self.prefix, self._suffix = (around.prefix, around.suffix) if around else ((), ())
        self._turns = turns or [([], marked)]
        self._encode = encode
        self._locate = locate
        self._around = around

    def with_text(self, marked: str, keep_special_tokens: bool) -> "Prompt":
        """Another text, tokenised in the same way."""
        return Prompt(marked, self._encode, self._locate, around=self._around if keep_special_tokens else None)

    def count_by_window(self, size: int) -> Iterator[int]:
        """The number of tokens in each window of `size` characters, so that counting can stop once it is too high."""
        for start in range(0, len(self.marked), size):
            yield len(self._encode(self.marked[start : start + size]))

    def spans(self) -> list[Span]:
        """`ids` with their offsets in `text`. The offsets are all 0 for a prompt that was built from `turns`."""
        if not self._locate:
            return [(token, 0, 0) for token in self.ids]
        before, after = ([(token, 0, 0) for token in ids] for ids in (self.prefix, self._suffix))
        return before + self._locate(self.marked) + after

    @property
    def ids(self) -> list[int]:
        """Not a `cached_property`: in Python 3.11 all instances share its lock, so prompts would queue for it."""
        ids = (token for opening, content in self._turns for token in opening + self._encode(content))
        return [*self.prefix, *ids, *self._suffix]


class Chat:
    """Renders with the model's template, or with Baichuan's role ids. A last assistant message is continued."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, str],
        role_ids: Mapping[str, int],
        parse_control_tokens: bool = False,
        vision: VisionSpec | None = None,
    ) -> None:
        """With `vision`, a message's content may be a list of `{"type": "image"}` and `{"type": "text", ...}`."""
        self._parses_control_tokens = parse_control_tokens
        self._vision = vision
        image_ids = (vision.token_id, tokenizer.vocabulary.encoder.find(vision.placeholder)) if vision else ()
        reserved = [token for token in (*role_ids.values(), *image_ids) if token is not None]
        self._controls = Controls(tokenizer, "".join(templates.values()), reserved)
        self.templates = templates
        self.source = templates.get("default")
        self.role_ids = role_ids
        self.tokenizer = tokenizer
        self._renderers = {
            name: compile_template(templates[name]) for name in templates.keys() & {"default", "tool_use"}
        }
        self._needs_parts = False
        if vision and self.source:
            self._needs_parts = not self._shows_strings()

    def quote(self, value: Any, keep_tags: bool = False) -> Any:
        """Mark control tokens in a client's value, so that they stay text. `render` does so unless it is `Quoted`."""
        return value if self._parses_control_tokens else self._controls.quote(value, keep_tags)

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None = None, /, **variables: Any) -> Prompt:
        tools = variables.pop("tools", tools)
        if not messages:
            raise TemplateError("there must be at least one message")
        try:
            chat = [self._quote_message(_as_templates_expect(message)) for message in messages]
            tools, variables = self.quote(tools), self.quote(variables)
        except RecursionError:
            raise TemplateError("the messages or tools are nested too deeply") from None
        renderer = self._renderers.get("tool_use" if tools and "tool_use" in self._renderers else "default")
        if renderer is None:
            continued = variables.get("continue_final_message", chat[-1].get("role") == "assistant")
            return self._render_role_ids(chat, variables.get("add_generation_prompt", not continued))

        if self._needs_parts:
            chat = list(map(_with_parts, chat))
        last = chat[-1]
        unfinished = last.get("role") == "assistant" and "content" in last and not last.get("tool_calls")
        continued = variables.pop("continue_final_message", unfinished and not variables.get("add_generation_prompt"))
        # To continue a message, the prompt is cut at a mark put after it. A space shows whether the template trims it.
        mark = f"END{secrets.token_hex(8)}"
        if continued:
            last["content"] = _with_ending(last.get("content"), mark + " ")
        context = {**self.tokenizer.vocabulary.named_tokens, "documents": None, "add_generation_prompt": not continued}
        try:
            text = renderer({**context, **variables, "messages": chat, "tools": tools})
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(unmarked(str(error)) or type(error).__name__) from None
        if continued:
            text, found, rest = text.rpartition(mark)
            if not found:
                raise TemplateError("the chat template leaves out the last message, so it cannot be continued")
            text = text if rest.startswith(" ") else text.rstrip()
        # Unlike a tokenizer, a vision model's processor adds special tokens unless the template has written BOS.
        vocabulary = self.tokenizer.vocabulary
        adds = self._vision and not text.startswith(vocabulary.named_tokens.get("bos_token", ()))
        return Prompt(text, self._encode, self._locate, around=vocabulary if adds else None)

    def _shows_strings(self) -> bool:
        """Some vision models' templates take only lists, and fail on a string or leave it out."""
        with contextlib.suppress(TemplateError):
            return _PROBE in self.render([{"role": "user", "content": _PROBE}]).text
        return False

    def _quote_message(self, message: Message) -> dict[str, Any]:
        prose = ("content", *_REASONING_KEYS) if message.get("role") in _ROLES_WITH_TAGS else ()
        return {self.quote(key): self.quote(value, keep_tags=key in prose) for key, value in message.items()}

    def _render_role_ids(self, chat: list[dict[str, Any]], add_generation_prompt: bool) -> Prompt:
        if not self.role_ids:
            raise TemplateError(
                "this model has no chat template. Send a plain prompt, or give one with --tokenizer-config-path"
            )
        if add_generation_prompt:
            chat = [*chat, {"role": "assistant"}]
        turns: list[tuple[list[int], str]] = []
        for message in chat:
            role, content = str(message.get("role")), message.get("content", "")
            if not isinstance(content, str):
                raise TemplateError("this model takes only text as a message's content")
            if role not in self.role_ids and (role != "system" or turns):
                raise TemplateError("this model takes one system message first, then user and assistant messages")
            turns.append(([self.role_ids[role]] if role in self.role_ids else [], content))
        text = "".join(self.tokenizer.decode(opening) + content for opening, content in turns)
        return Prompt(text, self._encode, turns=turns)

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, False) if self._parses_control_tokens else self._controls.ids(text)

    def _locate(self, text: str) -> list[Span]:
        if self._parses_control_tokens:
            return self.tokenizer.encode_with_offsets(text, False)
        return self._controls.spans(text)


def load_chat(
    path: str | Path,
    tokenizer: Tokenizer,
    *,
    config_path: str | Path | None = None,
    parse_control_tokens: bool = False,
    vision: VisionSpec | None = None,
) -> Chat:
    path = as_path(path)
    gguf_path = find_gguf(path)
    origins: list[str] = []
    templates: dict[str, str] = {}
    for place, found in _template_sources(path, gguf_path, config_path, processor_first=bool(vision)):
        if written := {name: source for name, source in found.items() if source.replace("\ufeff", "").strip()}:
            origins.append(place)
            templates = written | templates
        if "default" in templates:
            break
    origin = ", ".join(origins)
    role_ids = _gguf_role_ids(gguf_path, templates) if gguf_path else _role_ids(path)
    try:
        return Chat(tokenizer, templates, role_ids, parse_control_tokens, vision)
    except jinja2.TemplateSyntaxError as error:
        problem = f"has an error at line {error.lineno}: {error.message}"
    except Exception as error:  # Jinja leaves some errors to Python's compiler, and evaluates constants at once
        problem = f"cannot be compiled: {str(error)[:200]}"
    raise LoadError(
        f"The chat template in {origin} {problem}. Correct it, or give another with --tokenizer-config-path."
    )


def _as_templates_expect(message: Message) -> dict[str, Any]:
    plain = {key: None if value is NULL else value for key, value in message.items() if value is not None}
    reasoning = next((plain[key] for key in _REASONING_KEYS if key in plain), None)
    return plain if reasoning is None else {"thinking": reasoning} | plain | {"reasoning_content": reasoning}


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _with_ending(content: Any, ending: str) -> Any:
    if isinstance(content, str):
        return content + ending
    parts = list(content) if isinstance(content, list) else []
    for place in reversed(range(len(parts))):
        if isinstance(parts[place], Mapping) and isinstance(parts[place].get("text"), str):
            parts[place] = {**parts[place], "text": parts[place]["text"] + ending}
            return parts
    raise TemplateError("the last message has no text to continue")


def _templates_in(values: Mapping[str, Any], origin: object) -> dict[str, str]:
    settings = Settings(values, str(origin))
    if not settings.has("chat_template"):
        return {}
    match values["chat_template"]:
        case str(source):
            return {"default": source}
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            templates = {str(entry.get("name")): entry.get("template") for entry in entries}
        case other:
            templates = other
    if not isinstance(templates, dict) or not all(isinstance(source, str) for source in templates.values()):
        settings.refuse("chat_template", "set it to a template, or to a list of objects with a name and a template")
    return templates


def _template_sources(
    folder: Path, gguf_path: Path | None, config_path: str | Path | None, processor_first: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each place that may hold templates, with its templates by name. Earlier places win."""
    if config_path:
        yield str(config_path), _templates_in(read_json(Path(config_path)), config_path)
    if gguf_path:
        yield _gguf_templates(gguf_path)
        return
    files = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    if is_present(folder / "chat_template.jinja"):
        files["default"] = folder / "chat_template.jinja"
    yield ", ".join(map(str, files.values())), {name: read_text(path) for name, path in files.items()}
    configs = ("tokenizer_config.json", "processor_config.json")
    for name in ("chat_template.json", *(reversed(configs) if processor_first else configs)):
        if is_present(folder / name) and read_bytes(folder / name).decode("utf-8-sig", "replace").strip():
            yield str(folder / name), _templates_in(read_json(folder / name), folder / name)


def _gguf_templates(path: Path) -> tuple[str, dict[str, str]]:
    return str(path), {
        key.removeprefix(_GGUF_KEY).lstrip(".") or "default": source
        for key, source in read_gguf_part(path).metadata.items()
        if key.startswith(_GGUF_KEY) and isinstance(source, str)
    }


def _gguf_role_ids(path: Path, templates: Mapping[str, str]) -> dict[str, int]:
    """A GGUF file does not tell Baichuan's chat models from its base models, so all may chat."""
    is_baichuan = not templates and read_gguf_part(path).metadata.get("general.architecture") == "baichuan"
    return _BAICHUAN_ROLE_IDS if is_baichuan else {}


def _role_ids(folder: Path) -> dict[str, int]:
    """Baichuan's chat models name the tokens that open each turn. Its base models do not, and cannot chat."""
    generation = folder_settings(folder, "generation_config.json")
    if not any(generation.has(f"{role}_token_id") for role in _BAICHUAN_ROLE_IDS):
        return {}
    return {role: generation.integer(f"{role}_token_id", usual, least=0) for role, usual in _BAICHUAN_ROLE_IDS.items()}
