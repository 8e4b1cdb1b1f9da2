"""The checks of a grammar that need no compiler. The shard compiles it, and is the judge of the rest."""

import json
from typing import Any

from pydantic_core import from_json

from tgi_backends.options.sampling import Grammar
from tgi_router.http.errors import InvalidInput
from tgi_router.settings import MAX_GRAMMAR_CHARACTERS


def check_length(source: str) -> None:
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidInput(f"a grammar has up to {MAX_GRAMMAR_CHARACTERS} characters. Given: {len(source)}")


def json_grammar(schema: Any) -> Grammar:
    if isinstance(schema, str):
        check_length(schema)  # inside a string, it has escaped the limit on a body's arrays and objects
        try:
            schema = from_json(schema.removeprefix("\ufeff"), allow_inf_nan=False)
        except ValueError as error:
            raise InvalidInput(f"grammar is not valid: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidInput("grammar is not valid: a JSON schema must be an object")
    return Grammar("json", json.dumps(schema, ensure_ascii=False))
