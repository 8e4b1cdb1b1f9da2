"""What a chat is asked to continue, in no API's wire shape."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from tgi_backends.options.sampling import Grammar

IMAGE = f"\ufffc{secrets.token_hex(16)}\ufffc"  # an image's place in a message's text. No client can type it


def join_paragraphs(texts: Iterable[str]) -> str:
    """What goes around an image is left to the chat template."""
    return "\n\n".join(texts).replace(f"\n\n{IMAGE}", IMAGE).replace(f"{IMAGE}\n\n", IMAGE)


class PastCall(NamedTuple):
    name: str
    arguments: Any  # an object, unless the client's text was not JSON
    extra: Mapping[str, Any]  # other fields for the template, such as `id`


class Message(NamedTuple):
    role: str
    text: str
    calls: list[PastCall]
    extra: Mapping[str, Any]  # other fields for the template, such as `tool_call_id`
    reasoning: str = ""  # what the model thought before a past turn
    image_urls: tuple[str, ...] = ()  # one for each IMAGE in the text


class Tool(NamedTuple):
    name: str
    description: str | None
    parameters: dict[str, Any] | None  # a JSON schema
    extra: Mapping[str, Any]  # other fields for the template, such as `strict`


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"]
    names: list[str] | None  # of the tools that may be called, or None for all
    several: bool  # a reply may make more than one call


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    tool_choice: ToolChoice
    answer_grammar: Grammar | None  # what a reply that calls no tool must look like
    tool_prompt: str | None  # replaces the instruction that explains the tools
    template_variables: Mapping[str, Any]
    separate_reasoning: bool | None = None  # None follows --separate-reasoning
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None  # None continues an assistant's message
    add_generation_prompt: bool | None = None  # None adds one unless a message is continued

    @property
    def image_urls(self) -> list[str]:
        return [url for message in self.messages for url in message.image_urls]

    @property
    def variables(self) -> dict[str, Any]:
        """All that the template is told besides the messages and the tools."""
        names = ("reasoning_effort", "continue_final_message", "add_generation_prompt")
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        # Most templates know no degrees of effort, but have this switch.
        implied = {"enable_thinking": self.reasoning_effort != "none"} if self.reasoning_effort else {}
        return {**implied, **self.template_variables, **given}

    @property
    def continued_text(self) -> str:
        """The beginning that the client gave the reply, if any."""
        variables, last = self.variables, self.messages[-1]
        continued = variables.get("continue_final_message", not variables.get("add_generation_prompt"))
        return last.text if continued and last.role == "assistant" and not last.calls else ""
