"""The bodies of OpenAI-style requests. Unknown fields are ignored, and null means the default."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Discriminator, Field, Tag, model_validator

from .params import DEFAULT_MAX_TOKENS, MAX_LOGPROBS, SamplingParams, StructuredOutputs, TokenIds

MAX_CHOICES = 1024  # prompts times n
MAX_MESSAGES = 16384
MAX_TOOLS = 512
LENGTH_NAMES = AliasChoices("max_completion_tokens", "max_tokens")
WRAPPER_KEYS = {"name", "description", "strict", "schema"}
INPUTS = {"prompt", "messages", "tools", "tool_choice", "chat_template_kwargs", "response_format", "structured_outputs"}

# Fields of OpenAI's or vLLM's that would change the output, with a value that does not.
UNSUPPORTED: dict[str, Any] = {
    "allowed_token_ids": None,
    "audio": None,
    "bad_words": [],
    "best_of": 1,
    "chat_template": None,
    "documents": [],
    "function_call": "none",
    "functions": [],
    "guided_grammar": None,
    "logits_processors": [],
    "modalities": ["text"],
    "prompt_embeds": None,
    "prompt_logprobs": None,
    "suffix": "",
    "truncate_prompt_tokens": None,
    "use_beam_search": False,
    "web_search_options": None,
}


class Wire(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, BaseModel):  # such as a message from the openai package, given to `LLM.chat`
            data = data.model_dump()
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class TextPart(Wire):
    type: Literal["text", "refusal"] = "text"
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class CalledFunction(Wire):
    name: str
    arguments: str = "{}"


class Call(Wire):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[str, Tag("<text>")] | Annotated[list[TextPart], Field(fail_fast=True), Tag("<parts>")],
        Discriminator(lambda content: "<parts>" if isinstance(content, list) else "<text>"),
    ] = ""
    name: str | None = None
    tool_calls: Annotated[list[Call], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))

    def for_template(self) -> dict[str, Any]:
        """Some templates test whether a key exists, so empty ones are left out."""
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        others = {key: value for key, value in self.model_dump(exclude={"content"}).items() if value}
        return others | {"role": "system" if self.role == "developer" else self.role, "content": text}


class Function(Wire):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Wire):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Wire):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Field(fail_fast=True)]


class ToolChoice(Wire):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class Conversation(Wire):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[
        Annotated[Literal["none", "auto", "required"], Tag("<mode>")] | Annotated[ToolChoice, Tag("<named>")],
        Discriminator(lambda choice: "<mode>" if isinstance(choice, str) else "<named>"),
    ] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(
        default=None, description="A `schema` with its `name`, `description` and `strict`, or the schema itself."
    )
    beside: dict[str, Any] | None = Field(default=None, alias="schema")

    def constraint(self) -> StructuredOutputs:
        """OpenAI wraps the schema. Clients of other servers put it directly in `json_schema`, or beside `type`."""
        wrapper = self.json_schema or {}
        schema = wrapper.get("schema")
        if schema is None:
            schema = {key: value for key, value in wrapper.items() if key not in WRAPPER_KEYS}
        if not isinstance(schema, dict):
            raise ValueError("response_format.json_schema.schema must be an object")
        if schema and self.beside and schema != self.beside:
            raise ValueError("response_format has two schemas")
        if self.type == "json_schema" and self.json_schema is None and self.beside is None:
            raise ValueError("response_format needs a json_schema")
        schema = schema or self.beside or {}
        if self.type == "json_object" and not schema:
            return StructuredOutputs(json_object=True)
        return StructuredOutputs(json=schema)


class StreamOptions(Wire):
    include_usage: bool = False


class Named(Wire):
    model: str | None = None


class GenerationRequest(SamplingParams, Named):
    model_config = Wire.model_config

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    echo: bool = False
    response_format: ResponseFormat | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_other_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in UNSUPPORTED.keys() & data.keys():
            if data[name] not in (None, UNSUPPORTED[name]):
                raise ValueError(f"Octavo does not support {name}")
        # vLLM's earlier names for structured_outputs.
        guided = {key: value for key in ("json", "regex", "choice") if (value := data.get(f"guided_{key}")) is not None}
        if guided and data.get("structured_outputs"):
            raise ValueError("Give either structured_outputs or a guided_ field")
        return data | {"structured_outputs": guided} if guided else data

    @model_validator(mode="after")
    def _read_response_format(self) -> Self:
        if self.response_format and self.response_format.type != "text":
            if self.structured_outputs:
                raise ValueError("Give either response_format or structured_outputs")
            self.structured_outputs = self.response_format.constraint()
        return self

    def drop_inputs(self) -> None:
        """Once its jobs are made. A request may stay open for long, and these fields can be most of 16 MiB."""
        vars(self).update(dict.fromkeys(INPUTS & vars(self).keys()))


def _prompt_kind(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return "<text>"
    return "<many>" if prompt and isinstance(prompt[0], str | list) else "<ids>"


Text = Annotated[str, Tag("<text>")]
Ids = Annotated[TokenIds, Tag("<ids>")]
Prompt = Annotated[Text | Ids, Discriminator(lambda prompt: "<ids>" if isinstance(prompt, list) else "<text>")]
Prompts = Annotated[list[Prompt], Field(max_length=MAX_CHOICES, fail_fast=True), Tag("<many>")]


class CompletionRequest(GenerationRequest):
    prompt: Annotated[Text | Ids | Prompts, Discriminator(_prompt_kind)]
    max_tokens: int | None = Field(default=DEFAULT_MAX_TOKENS, ge=0, validation_alias=LENGTH_NAMES)
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        return list(self.prompt) if _prompt_kind(self.prompt) == "<many>" else [self.prompt]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"The number of prompts times n must be at most {MAX_CHOICES}")
        self.prompt_logprobs = self.logprobs if self.echo else None
        return self


class ChatRequest(GenerationRequest, Conversation):
    max_tokens: int | None = Field(default=None, ge=1, validation_alias=LENGTH_NAMES)
    wants_logprobs: bool = Field(default=False, validation_alias="logprobs")
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS, validation_alias="top_logprobs")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.echo:
            raise ValueError("Octavo does not support echo in a chat")
        if self.logprobs and not self.wants_logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        self.logprobs = (self.logprobs or 0) if self.wants_logprobs else None
        return self


class TokenizeText(Named):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(Named, Conversation):
    pass


class DetokenizeRequest(Named):
    tokens: TokenIds
