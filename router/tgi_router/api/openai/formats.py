"""The ways to ask for an answer that follows a grammar: OpenAI's, TGI's and vLLM's."""

import re
from typing import Any, Literal

from pydantic import Field

from tgi_backends.options.sampling import Grammar
from tgi_router.api.grammars import NamedSchema, RegexGrammar
from tgi_router.http.bodies import Body, Strings
from tgi_router.inputs.grammars import check_length, json_grammar
from tgi_router.inputs.validation import require

_NOT_LITERAL = re.compile(r"[^\w\x80-\U0010ffff]")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: Any = Field(default=None, description="TGI's form, as in `grammar`")

    def read(self) -> Grammar | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            require(isinstance(self.value, str), "`response_format.value` must be a regex")
            return RegexGrammar(type="regex", value=self.value).read()
        if self.type != "json_schema":
            return json_grammar({"type": "object"} if self.value is None else self.value)
        if self.json_schema:
            return json_grammar(self.json_schema.schema_)
        require(isinstance(self.value, dict) and "schema" in self.value, "`response_format.json_schema` is missing")
        return json_grammar(self.value["schema"])


class StructuredOutputs(Body):
    json_: Any = Field(default=None, alias="json", description="A JSON schema, as an object or a string")
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None
    grammar: Any = Field(default=None, description="Refused")
    structural_tag: Any = Field(default=None, description="Refused")


class FormatFields(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = Field(default=None, description="A JSON schema, as an object or a string")
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: Any = Field(default=None, description="Refused")

    def read_grammar(self) -> Grammar | None:
        outputs = self.structured_outputs or StructuredOutputs()
        require(
            not (self.guided_grammar or outputs.grammar or outputs.structural_tag),
            "`guided_grammar`, and `grammar` and `structural_tag` in `structured_outputs`, are not supported: "
            "give a JSON schema, a regex or choices",
        )
        schemas = (self.guided_json, outputs.json_, {"type": "object"} if outputs.json_object else None)
        patterns = [pattern for pattern in (self.guided_regex, outputs.regex) if pattern is not None]
        patterns += [_any_of(choices) for choices in (self.guided_choice, outputs.choice) if choices is not None]
        grammars = {json_grammar(schema) for schema in schemas if schema is not None}
        grammars |= {RegexGrammar(type="regex", value=pattern).read() for pattern in patterns}
        if self.response_format and (grammar := self.response_format.read()):
            # Clients that add a schema in one of vLLM's fields often leave OpenAI's JSON mode on.
            is_json_mode = self.response_format.type == "json_object" and self.response_format.value is None
            if not (is_json_mode and any(other.kind == "json" for other in grammars)):
                grammars.add(grammar)
        require(
            len(grammars) <= 1,
            "give one format only, in `response_format`, `structured_outputs`, `guided_json`, `guided_regex` "
            "or `guided_choice`",
        )
        return next(iter(grammars), None)


def _any_of(choices: list[str]) -> str:
    """A regex for exactly these texts."""
    require(choices, "`guided_choice` and `structured_outputs.choice` need at least one choice")
    check_length("|".join(choices))
    escaped = (_NOT_LITERAL.sub(lambda found: f"\\x{ord(found[0]):02x}", choice) for choice in dict.fromkeys(choices))
    return f"({'|'.join(escaped)})"
