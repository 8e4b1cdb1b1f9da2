"""Whatever a template does with a request's values, it is stopped before they multiply."""

import json
import tracemalloc

import jinja2
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tgi_backends.text import template_limits
from tgi_backends.text.template import compile_template

EACH = "{%% set ns = namespace(s='', l=[]) %%}{%% for m in many %%}%s{%% endfor %%}"
GROWING = [
    EACH % "{{ text }}",
    EACH % "{{ m + text + m }}",
    EACH % "{% set ns.s = ns.s + text %}",
    EACH % "{% set ns.s = ns.s ~ m ~ text %}",
    EACH % "{% set ns.l = ns.l + [{'a': text | upper}] %}",
    "{% macro all() %}" + EACH % "{{ text | upper }}" + "{% endmacro %}{{ all() | length }}",
    "{% set all %}" + EACH % "{{ text | upper }}" + "{% endset %}{{ all | length }}",
    *(
        "{{ (%s) | length }}" % expression  # noqa: UP031
        for expression in (
            "many | join(text)",
            "many | map('upper') | join(d=text)",
            "text.join(many)",
            "many | map(attribute='absent', default=text) | list | string",
            "many | map('replace', 'a', text) | list",
            "text | replace('a', text)",
            "text.replace('a', text)",
            "'-' * number",
            "number * '-'",
            "([text] * (many | length)) | string",
            "lines | indent(number)",
            "lines | indent(width=text)",
            "lines | wordwrap(1, wrapstring=text)",
            "'a' | center(number)",
            "'a'.ljust(number)",
            "'a\\tb'.expandtabs(number)",
            "many | batch(number, 0) | list",
            "('%' ~ number ~ 's') % 'a'",
            "'%*s' % (number, 'a')",
            "('%' ~ number ~ 's') | format('a')",
            "('{:' ~ number ~ '}').format('a')",
            "'{:>{}}'.format('a', number)",
            "('{0}' * (many | length)).format(text)",
            "many | tojson(indent=number)",
            "many | tojson(separators=(text, ':'))",
            "deep | tojson(indent=4)",
            "deep | pprint",
        )
    ),
]


def variables(scale):
    deep = [0] * scale
    for _ in range(min(scale, 150)):
        deep = [deep]
    return {"text": "a" * scale, "lines": "a\n" * scale, "many": ["a"] * scale, "number": scale * scale, "deep": deep}


@pytest.mark.parametrize("source", [*GROWING, "{{ 7 ** number }}", "{{ strftime_now('%999Y' * (many | length)) }}"])
def test_growth_is_refused_before_the_memory_is_taken(source, monkeypatch):
    monkeypatch.setattr(template_limits, "MAX_CHARACTERS", 500_000)
    render, given = compile_template(source), variables(5000)  # unchecked, most would take 25 MB
    tracemalloc.start()
    try:
        with pytest.raises(jinja2.TemplateError, match="more than 500000 characters"):
            render(given)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("source", GROWING)
def test_small_values_render_as_in_plain_jinja(source):
    source = source.replace(") | length }}", ") }}") + "{{ ns.s ~ ns.l if ns is defined }}"
    plain = ImmutableSandboxedEnvironment()
    plain.filters["tojson"] = json.dumps
    assert compile_template(source)(variables(3)) == plain.from_string(source).render(variables(3))


def test_appending_to_one_text_is_paid_for_once():
    source = EACH % "{% set ns.s = ns.s + text ~ m %}" + "{{ ns.s }}"
    assert compile_template(source)({"many": ["b"] * 1000, "text": "a" * 999}) == ("a" * 999 + "b") * 1000


def test_nested_loops_end_and_the_next_render_starts_afresh(monkeypatch):
    monkeypatch.setattr(template_limits, "MAX_ITERATIONS", 110)
    render = compile_template("{% for a in many %}{% for b in many %}{% endfor %}{{ loop.revindex }}{% endfor %}")
    with pytest.raises(jinja2.TemplateError, match="loops over 110 times"):
        render({"many": [0] * 11})
    assert render({"many": [0] * 10}) == "10987654321"
