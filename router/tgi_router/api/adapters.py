"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`, with vLLM's bodies, answers and statuses."""

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from tgi_router.api.dialects import OPENAI
from tgi_router.http.bodies import Body
from tgi_router.http.errors import BodyError
from tgi_router.pipeline.routes import Command, Route
from tgi_router.service import Service
from tgi_router.settings import MAX_MODEL_CHARACTERS, MAX_PATH_CHARACTERS


class LoadAdapterRequest(Body):
    lora_name: str = Field(default="", description="What requests will give as `model` or `adapter_id`")
    lora_path: str = Field(default="", description="A folder inside `--lora-adapter-dir`: absolute, or from there")
    load_inplace: bool | None = Field(default=False, description="Replace an adapter of this name")


class UnloadAdapterRequest(Body):
    lora_name: str = ""
    lora_int_id: int | None = Field(default=None, description="Ignored, as in vLLM")


def load_lora_adapter(service: Service, body: LoadAdapterRequest) -> Command:
    """Load a PEFT adapter. Needs `--lora-adapter-dir`."""
    name = _checked_name(service, body.lora_name)
    _check_text("lora_path", body.lora_path, MAX_PATH_CHARACTERS)
    if name == service.settings.model_id:
        raise BodyError(400, "`lora_name` is the name of the base model. Choose another.")

    async def run() -> Response:
        await service.adapters.load(name, body.lora_path, bool(body.load_inplace))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    return Command(run)


def unload_lora_adapter(service: Service, body: UnloadAdapterRequest) -> Command:
    """Unload an adapter. Requests that have begun with it finish with it. Needs `--lora-adapter-dir`."""
    name = _checked_name(service, body.lora_name)

    async def run() -> Response:
        await service.adapters.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return Command(run)


def _checked_name(service: Service, name: str) -> str:
    if not service.model.loads_adapters:
        raise BodyError(404, "Loading and unloading adapters is off. Start the server with --lora-adapter-dir.")
    _check_text("lora_name", name, MAX_MODEL_CHARACTERS)
    if not name.isprintable():  # logs list it
        raise BodyError(400, "`lora_name` has a control character. Leave that out.")
    return name


def _check_text(field: str, text: str, longest: int) -> None:
    if not text.strip():
        raise BodyError(400, f"`{field}` must be provided.")
    if len(text) > longest:
        raise BodyError(400, f"`{field}` has up to {longest} characters. Given: {len(text)}")


LOAD_ADAPTER = Route(OPENAI, LoadAdapterRequest, load_lora_adapter, counted=False)
UNLOAD_ADAPTER = Route(OPENAI, UnloadAdapterRequest, unload_lora_adapter, counted=False)
