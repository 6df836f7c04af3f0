"""What the scheduler asks of the device, and what came of it. A Step holds only integers and arrays."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..configs.sampling import FinishReason

LAST_SAMPLED = -1  # in place of a token that the host has not seen yet


class Score(NamedTuple):
    """Prompt tokens whose logprobs are wanted."""

    request: int
    first_token: int  # in the packed batch, the token that predicts targets[0]
    targets: np.ndarray
    alternatives: int


class Transfer(NamedTuple):
    """Page copies between the tiers, which succeed or fail together."""

    id: int
    to_host: bool
    pages: list[tuple[int, int]]  # (device page, host page)


@dataclass(slots=True)
class Step:
    """In order: edit the page tables, copy pages, run the rows, then start the transfers."""

    # [rows] int32, sorted so that short rows come first and the longest last.
    slots: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray
    samples: np.ndarray  # how many of a row's last tokens are sampled from: 0, or 1 plus its drafts
    tokens: np.ndarray  # packed
    admissions: list[tuple[int, int]] = field(default_factory=list)  # (slot, request)
    page_edits: list[tuple[int, int, int, int]] = field(default_factory=list)  # (lane, slot, index, page)
    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target)
    scores: list[Score] = field(default_factory=list)
    groups: list[tuple[np.ndarray, int]] = field(default_factory=list)  # (rows, shared tokens)
    transfers: list[Transfer] = field(default_factory=list)


@dataclass(slots=True)
class Progress:
    """What a step added, by request. Rows that were aborted or preempted in the meantime are left out."""

    started: dict[int, int] = field(default_factory=dict)  # cached prompt tokens
    scored: list[int] = field(default_factory=list)
    tokens: dict[int, list[int]] = field(default_factory=dict)
    first_sample: dict[int, int] = field(default_factory=dict)  # of `tokens`, where logprobs are wanted
    finished: dict[int, FinishReason] = field(default_factory=dict)
