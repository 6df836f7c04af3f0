"""The settings that only `octavo serve` has."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .settings import EngineSettings

ToolFormatName = Literal["hermes", "llama3_json", "mistral", "mistral_v11", "deepseek_v3", "deepseek_v31"]


def _check_key(key: str) -> str:
    if not re.fullmatch("[!-~]+", key):
        raise ValueError("A key must be printable ASCII, with no space")
    return key


def _as_browsers_send(origin: str) -> str:
    if not (found := re.fullmatch(r"(\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+)/?", origin.lower())):
        raise ValueError("An origin is `*`, or a scheme and host such as https://example.com")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", found[1])


class ServerSettings(EngineSettings):
    """What it takes to serve a model."""

    host: str = Field(default="127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The port. 0 picks a free one.")
    served_model_name: str | None = Field(default=None, description="The name that requests use. By default, MODEL.")
    api_key: list[Annotated[str, AfterValidator(_check_key)]] = Field(
        default=[],
        repr=False,
        description="A key that requests must carry. Each key has its own prefix cache. Repeatable.",
    )
    auth: bool = Field(default=True, description="Beyond loopback, generate a key if none is given.")
    public_metrics: bool = Field(default=False, description="Serve /metrics without a key.")
    allowed_origins: list[Annotated[str, AfterValidator(_as_browsers_send)]] = Field(
        default=[], description="A web origin whose pages may call the API, or `*`. Repeatable."
    )
    chat_template: str | None = Field(
        default=None, description="A Jinja file to use in place of the checkpoint's chat template."
    )
    tool_call_parser: ToolFormatName | None = Field(
        default=None, description="How the model writes tool calls. By default, what its template shows."
    )
    max_queued_seqs: int = Field(
        default=4096, ge=0, description="Sequences that may be open beyond --max-num-seqs. The keys share them."
    )
    read_timeout: float = Field(
        default=30, gt=0, description="Seconds that a client gets to send its headers, and that its body may stall."
    )
    drain_timeout: float = Field(
        default=25, ge=0, description="Seconds that open requests get to finish after SIGTERM."
    )
    stall_timeout: float = Field(
        default=300, gt=0, description="Seconds without progress after which the engine counts as dead."
    )
