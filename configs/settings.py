"""The one schema behind the flags, `--config FILE` and `OCTAVO_*` variables."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat

CacheFormat = Literal["auto", "int8", "fp8", "int4"]
MOST_SEQS = 4096
DTYPE_NAMES = {"bf16": "bfloat16", "half": "float16", "fp16": "float16", "float": "float32", "fp32": "float32"}
MULTIPLES = {"k": 1000, "K": 1 << 10, "m": 1000_000, "M": 1 << 20}  # as vLLM reads them


def _expand_multiple(count: object) -> object:
    found = re.fullmatch(r"([0-9]{1,9})([kKmM])", count) if isinstance(count, str) else None
    return int(found[1]) * MULTIPLES[found[2]] if found else count


Tokens = Annotated[int | None, BeforeValidator(_expand_multiple)]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(lambda name: DTYPE_NAMES.get(str(name), name))
]


class EngineSettings(BaseModel):
    """What it takes to run a model."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str = Field(description="A hub name or a folder.")
    revision: str | None = Field(default=None, description="The hub branch, tag or commit.")
    load_format: Literal["auto", "dummy"] = Field(
        default="auto", description="`dummy` makes random weights from config.json alone."
    )
    device: Literal["auto", "cuda", "cpu"] = Field(default="auto", description="The GPU if there is one.")
    backend: Literal["auto", "triton", "cpu"] = Field(
        default="auto", description="The kernels. `triton` on a CPU needs TRITON_INTERPRET=1."
    )
    dtype: Dtype = Field(default="auto", description="The checkpoint's, where the device runs it well.")
    max_model_len: Tokens = Field(
        default=None, ge=2, description="Tokens in a prompt and its output. Fitted to the model and the pool."
    )
    max_num_seqs: int | None = Field(default=None, ge=1, le=MOST_SEQS, description="Sequences that run at once.")
    max_num_batched_tokens: Tokens = Field(default=None, ge=1, le=1 << 17, description="Tokens in a step.")
    gpu_memory_utilization: float = Field(
        default=0.92, gt=0, le=1, description="The share of the GPU's memory that Octavo may fill."
    )
    kv_cache_tokens: Tokens = Field(
        default=None,
        ge=1,
        description="The size of the device tier. By default, a GPU's free memory, or 4 GiB on a CPU.",
    )
    kv_cache_dtype: CacheFormat = Field(default="auto", description="The cache's format. `auto` is exact.")
    layer_budgets: list[PositiveFloat] = Field(
        default=[],
        description="Tokens that each band of layers keeps, from the lowest (256,768,1536), or shares (0.1,0.3,0.6).",
    )
    layer_budget_total: Tokens = Field(
        default=None, ge=1, description="The tokens that the shares in --layer-budgets divide among the bands."
    )
    host_cache_gb: float | None = Field(
        default=None, ge=0, description="GiB of RAM for evicted pages. A share of the RAM on a GPU, 0 on a CPU."
    )
    prefix_caching: bool = Field(default=True, description="Reuse the pages of prefixes seen before.")
    prefix_attention: bool = Field(default=True, description="Read a shared prefix once for all its rows.")
    speculation: bool = Field(default=True, description="Draft tokens from the context and verify them.")
    enforce_eager: bool = Field(default=False, description="Do not replay steps from graphs.")
    self_check: bool = Field(default=True, description="On a GPU, compare the kernels with plain torch at start.")
    tensor_parallel_size: int = Field(default=1, ge=1, description="Devices that the model is spread over.")
