"""A sandbox in which a request cannot make a template build a huge text, or loop for minutes.

Each render has a budget of characters and of loop iterations. An operation that can enlarge a value first spends what
it may add (the `_paid` functions), and fails if the budget is gone.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_CHARACTERS = 16_000_000
MAX_ITERATIONS = 4_000_000

_FIELD = re.compile(r"%[^a-zA-Z%]*|\{[^{}]*")
_SEQUENCES = (str, list, tuple)


@dataclass
class _Spent:
    characters: int = 0
    iterations: int = 0


_spent: ContextVar[_Spent] = ContextVar("spent")


def spend(characters: int) -> None:
    spent = _spent.get()
    spent.characters += max(characters, 0)
    _check(spent.characters)


def _check(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise jinja2.TemplateError(
            f"the chat template builds more than {MAX_CHARACTERS} characters from this request. "
            "Send fewer or smaller messages, tools or `chat_template_kwargs`"
        )


def text_size(value: Any, indent: int = 0, separator: int = 2) -> int:
    """About how long the value is when written out. Counting stops once it is past the limit."""
    if isinstance(value, str):
        return len(value)
    size, depth, level = 0, 0, [value]
    while level and size <= MAX_CHARACTERS:
        depth += 1
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict | list | tuple):
                size += len(item) * (separator + depth * indent)
                if size > MAX_CHARACTERS:
                    break
                inner += [*item, *item.values()] if isinstance(item, dict) else item
            else:
                size += 1 + (item.bit_length() // 3 if isinstance(item, int) else 0)
        level = inner
    return size


def width_of(padding: Any) -> int:
    """Padding is given as a number of spaces, or as the text itself."""
    return abs(padding) if isinstance(padding, int) else text_size(padding)


def formatted_size(form: Any, *args: Any, **kwargs: Any) -> int:
    """The most that `%`, `format` or `strftime` can add to `form`."""
    values = [*args, *kwargs.values()]
    fields = _FIELD.findall(str(form))
    # A width can also be one of the values.
    takes_width = any("*" in field or field.endswith((":", "<", ">", "^", ".")) for field in fields)
    widest = max(map(width_of if takes_width else text_size, values), default=0)
    return sum(widest + sum(int(digits[:12]) for digits in re.findall(r"[1-9]\d*", field)) for field in fields)


def _joined_size(items: Any, d: Any = "", attribute: Any = None) -> int:
    return len(items) * text_size(d) + (text_size(items) if attribute is None else 0)


def _replaced_size(text: Any, old: Any, new: Any, count: int | None = None) -> int:
    found = str(text).count(str(old))
    return (found if count is None or count < 0 else min(found, count)) * (text_size(new) - text_size(old))


def _padded_size(value: Any, *args: Any, **kwargs: Any) -> int:
    given = [*args, *kwargs.values()]
    return sum(abs(one) for one in given if isinstance(one, int)) * text_size(given)


def _interleaved_size(text: Any, *args: Any, **kwargs: Any) -> int:
    return text_size(text) * max(map(text_size, [*args, *kwargs.values()]), default=1)


# What each filter, or method of a string, can add. The parameters have Jinja's names.
_GROWTH: dict[str, Callable[..., int]] = {
    "join": _joined_size,
    "replace": _replaced_size,
    "indent": lambda text, width=4, first=False, blank=False: (len(str(text).splitlines()) + 1) * width_of(width),
    "expandtabs": lambda text, tabsize=8: text.count("\t") * tabsize,
    "map": lambda items, *args, default="", **kwargs: len(items or ()) * text_size(default),
    "pprint": lambda value: text_size(value, indent=4),
    **dict.fromkeys(("format", "format_map"), formatted_size),
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "batch", "slice", "round"), _padded_size),
    **dict.fromkeys(("wordwrap", "urlize", "translate"), _interleaved_size),
}


def _listed(args: Iterable[Any]) -> list[Any]:
    """An iterator can be read only once, and measuring reads it."""
    return [list(one) if isinstance(one, Iterator) else one for one in args]


def _paid_filter(function: Callable[..., Any], growth: Callable[..., int]) -> Callable[..., Any]:
    @wraps(function)
    def paid(*args: Any, **kwargs: Any) -> Any:
        given = _listed(args)
        from_jinja = isinstance(given[0], jinja2.Environment | nodes.EvalContext | Context)
        spend(growth(*given[from_jinja:], **kwargs))
        return function(*given, **kwargs)

    return paid


def _paid_output(value: Any) -> Any:
    spend(text_size(value))
    return value


def _paid_parts(parts: list[Any]) -> str:
    """Jinja's `~`. The longest part is free, or a template that appends to a text would pay for all of it each time."""
    longest = max((len(part) for part in parts if isinstance(part, str)), default=0)
    spend(sum(map(text_size, parts)) - longest)
    return "".join(map(str, parts))


def _paid_iterations(items: Iterable[Any]) -> Iterator[Any]:
    spent = _spent.get()
    for item in items:
        spent.iterations += 1
        if spent.iterations > MAX_ITERATIONS:
            raise jinja2.TemplateError(
                f"the chat template loops over {MAX_ITERATIONS} times for this request. Send fewer messages or tools"
            )
        yield item


class _Meter(NodeTransformer):
    """The sandbox has no hook for loops or for `~`, so they are sent through filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "paid_iterations", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Filter(nodes.List(node.nodes), "paid_parts", [], [], None, None, lineno=node.lineno)


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, **options: Any) -> None:
        super().__init__(finalize=_paid_output, **options)
        del self.globals["lipsum"]
        for name in self.filters.keys() & _GROWTH.keys():
            self.filters[name] = _paid_filter(self.filters[name], _GROWTH[name])
        self.filters.update(paid_iterations=_paid_iterations, paid_parts=_paid_parts)

    def renderer(self, source: str) -> Callable[[dict[str, Any]], str]:
        template = self.from_string(_Meter().visit(self.parse(source)).set_environment(self))

        def render(variables: dict[str, Any]) -> str:
            token = _spent.set(_Spent())
            try:
                return template.render(variables)
            finally:
                _spent.reset(token)

        return render

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output. A template's literal text passes through no hook, so it is counted here."""
        kept, size = [], 0
        for piece in pieces:
            size += len(piece)
            _check(size)
            kept.append(piece)
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and isinstance(left, _SEQUENCES) and isinstance(right, _SEQUENCES):
            spend(text_size(left if len(left) < len(right) else right))  # as in `_paid_parts`
        elif operator == "%" and isinstance(left, str):
            spend(formatted_size(left, *(right if isinstance(right, tuple) else [right])))
        elif operator == "*" and isinstance(left, _SEQUENCES) and isinstance(right, int):
            spend(text_size(left) * right)
        elif operator == "*" and isinstance(left, int):
            spend(text_size(right) * (left if isinstance(right, _SEQUENCES) else text_size(left)))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            spend((text_size(left) * right) ** 2)  # multiplying takes time by the square of the digits
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        text = getattr(method, "__self__", None)
        if isinstance(text, str) and method.__name__ in _GROWTH:
            args = tuple(_listed(args))
            named = {name: value for name, value in kwargs.items() if not name.startswith("_")}  # Jinja adds its own
            given = (*args, text) if method.__name__ == "join" else (text, *args)
            spend(_GROWTH[method.__name__](*given, **named))
        return super().call(context, function, *args, **kwargs)
