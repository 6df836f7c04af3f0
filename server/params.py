"""What a caller may ask of sampling, and how that becomes the engine's `Sampling`."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ..configs.checkpoint import Checkpoint
from ..configs.errors import OctavoError, RequestError
from ..configs.sampling import Sampling

MAX_LOGPROBS = 20
DEFAULT_MAX_TOKENS = 16
MAX_CONSTRAINT_TEXT = 1 << 20  # before it is parsed; the grammar made from it has a lower limit
# These default to generation_config.json.
MODEL_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}

TokenIds = Annotated[list[Annotated[int, Field(strict=True, ge=0)]], Field(fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=256, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop or []),
]


class StructuredOutputs(BaseModel):
    """At most one constraint on the output."""

    model_config = ConfigDict(populate_by_name=True, extra="forbid")

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _bound(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if any(isinstance(value, str) and len(value) > MAX_CONSTRAINT_TEXT for value in data.values()):
            raise ValueError(f"A constraint must have at most {MAX_CONSTRAINT_TEXT} characters")
        return dict(itertools.islice(data.items(), 16))  # each unknown key is an error, and only one is shown


class SamplingParams(BaseModel):
    """The names and meanings are vLLM's. None leaves a field to the model's generation_config.json."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    n: int = Field(default=1, ge=1, le=128)
    max_tokens: int | None = Field(default=DEFAULT_MAX_TOKENS, ge=0)  # None: what the context leaves
    min_tokens: int = Field(default=0, ge=0)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] = {}
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 63)
    stop: Stops = []
    stop_token_ids: TokenIds = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str = Field(default="", max_length=1024)
    priority: int = Field(default=0, ge=-(1 << 31), lt=1 << 31)

    def resolve(
        self, defaults: Mapping[str, Any], eos_ids: Iterable[int], vocab_size: int, grammar: str | None
    ) -> Sampling:
        """What all of a request's prompts share. Each still needs its `max_tokens` and `seed`."""
        check_ids(self.stop_token_ids, vocab_size, "stop_token_ids")
        check_ids(self.logit_bias, vocab_size, "logit_bias")
        if grammar and (self.min_tokens or self.ignore_eos):
            param = "min_tokens" if self.min_tokens else "ignore_eos"
            raise RequestError(f"{param} cannot be used with a constraint, which decides when to end.", param)
        stop_ids = {*self.stop_token_ids, *(id for id in eos_ids if id < vocab_size and not self.ignore_eos)}
        if self.min_tokens and len(stop_ids) == vocab_size:
            raise RequestError("min_tokens cannot be met when every token is a stop token.", "min_tokens")
        chosen = {
            name: default if (given := getattr(self, name)) is None else given for name, default in defaults.items()
        }
        return Sampling(
            max_tokens=0,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            min_tokens=self.min_tokens,
            stop_ids=tuple(stop_ids),
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            grammar=grammar,
            **chosen,
        )


def check_ids(ids: Iterable[int], vocab_size: int, param: str) -> None:
    if min(ids, default=0) < 0 or max(ids, default=0) >= vocab_size:
        raise RequestError(f"{param} has a token id outside the vocabulary (0 to {vocab_size - 1}).", param)


def model_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.read_json("generation_config.json")
    given = {name: config[name] for name in MODEL_DEFAULTS if config.get(name) is not None}
    if (samples := config.get("do_sample")) not in (None, True, False):
        raise OctavoError(f"generation_config.json of {checkpoint.name}: do_sample must be true or false.")
    if samples is not None and not samples:
        given["temperature"] = 0.0
    try:
        return MODEL_DEFAULTS | SamplingParams(**given).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise OctavoError(f"generation_config.json of {checkpoint.name}: {request_error(error)}") from None


def request_error(error: ValidationError) -> RequestError:
    """Names the first bad field. It never quotes the value, which may be a prompt."""
    first = error.errors(include_input=False, include_url=False)[0]
    # Beside fields and indices, a location has the names of a union's members: `list[str]`, `<ids>`.
    path = [str(part)[:64] for part in first["loc"] if str(part).replace("_", "").isalnum() and part != "str"]
    reason = first["msg"].removeprefix("Value error, ").rstrip(".")
    if not path:
        return RequestError(f"{reason}." if first["type"] == "value_error" else f"The body: {reason}.")
    return RequestError(f"{'.'.join(path)}: {reason}.", ".".join(path))
