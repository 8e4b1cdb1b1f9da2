"""Grammars in the shapes of TGI's `grammar`, which `response_format` takes too."""

from typing import Any, Literal

from pydantic import Field

from tgi_backends.options.sampling import Grammar
from tgi_router.http.bodies import Body
from tgi_router.http.errors import InvalidInput
from tgi_router.inputs.grammars import json_grammar


class RegexGrammar(Body):
    type: Literal["regex"]
    value: str

    def read(self) -> Grammar:
        if not self.value:  # the shard would take that for no grammar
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
