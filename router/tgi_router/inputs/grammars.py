"""Grammars as clients write them. The shard compiles them, and is the judge of whether they are valid."""

import json
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from tgi_backends.options.sampling import Grammar
from tgi_router.http.bodies import Body
from tgi_router.http.errors import InvalidInput
from tgi_router.settings import MAX_GRAMMAR_CHARACTERS


class RegexGrammar(Body):
    type: Literal["regex"]
    value: str

    def read(self) -> Grammar:
        if not self.value:  # on the wire, that would mean no grammar
            raise InvalidInput("grammar is not valid: the regex is empty")
        return Grammar("regex", self.value)


class JsonGrammar(Body):
    type: Literal["json", "json_object"]
    value: Any = Field(description="A JSON schema, as an object or a string")

    def read(self) -> Grammar:
        return json_grammar(self.value)


class NamedSchema(Body):
    schema_: Any = Field(alias="schema")


class JsonSchemaGrammar(Body):
    type: Literal["json_schema"]
    value: NamedSchema

    def read(self) -> Grammar:
        return json_grammar(self.value.schema_)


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
