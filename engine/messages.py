"""What the engine takes and gives. Token ids only, and no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..configs.sampling import FinishReason, Sampling


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence. A request for `n` choices is `n` of these, which share pages through the prefix index."""

    id: int
    prompt: Sequence[int]
    sampling: Sampling
    tenant: str = ""  # pages are shared only within one (tenant, salt)
    salt: str = ""
    priority: int = 0  # lower runs first


class Logprobs(NamedTuple):
    """Of consecutive tokens, before any penalty, bias or filter."""

    chosen: np.ndarray  # [tokens]
    top_ids: np.ndarray  # [tokens, k], likeliest first; empty for WHOLE_VOCABULARY
    top: np.ndarray  # [tokens, k]; in id order for WHOLE_VOCABULARY


class Finish(NamedTuple):
    reason: FinishReason
    error: str | None = None
    bad_request: bool = False  # the error is the request's own doing


@dataclass(frozen=True, slots=True)
class Stats:
    """Gauges, then totals since the start."""

    running: int
    waiting: int
    compiling: int  # of the waiting, those whose grammar is not ready
    pages_used: int  # held by sequences
    pages_shared: int  # of those, held by more than one
    pages_cached: int  # held only by the prefix index
    pages_offloaded: int
    queried_tokens: int
    device_hit_tokens: int
    host_hit_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    computed_tokens: int


@dataclass(slots=True)
class Outputs:
    """One step's news, by request id. Read the fields in order: a sequence may start and end in one step."""

    started: dict[int, int] = field(default_factory=dict)  # prompt tokens that were cached
    prompt_logprobs: dict[int, Logprobs] = field(default_factory=dict)  # the next chunk, from prompt token 1
    tokens: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # of `tokens`
    finished: dict[int, Finish] = field(default_factory=dict)  # aborted sequences are not reported


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What start-up settled on."""

    device: str
    backend: str
    dtype: str
    cache_dtype: str
    vocab_size: int
    max_model_len: int  # any sequence up to this length fits the pool
    max_num_seqs: int
    max_num_batched_tokens: int
    weight_bytes: int
    page_bytes: int
    device_pages: int
    host_pages: int
    kv_cache_tokens: int
    interpreted: bool  # Triton's interpreter: a step may take minutes
