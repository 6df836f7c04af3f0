"""Seeded loads for a server: prompts of natural text as token ids, so that their lengths are exact."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

FRESH_TOKENS = 4
COPY_CUE = "\n\nHere is the same passage again, word for word:\n\n"
COPY_START = 8
MAX_SPREAD = 8  # times the mean length


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    input_tokens: int  # after the shared ones
    output_tokens: int
    shared_tokens: int = 0
    spread: float = 0.0  # sigma of the log-normal that lengths follow
    turns: int = 1
    quotes: bool = False


WORKLOADS = {
    "cpu": {
        "single": Workload(3, 1, 128, 128),
        "edit": Workload(3, 1, 256, 192, quotes=True),
        "chat": Workload(32, 32, 128, 64),
        "prefix": Workload(16, 16, 30, 32, shared_tokens=1500),
        "long": Workload(2, 2, 3000, 64),
        "turns": Workload(6, 1, 2000, 16, turns=3),
    },
    "gpu": {
        "single": Workload(4, 1, 128, 512),
        "edit": Workload(4, 1, 1024, 768, quotes=True),
        "chat": Workload(1000, 1000, 220, 200, spread=0.9),
        "prefix": Workload(64, 64, 128, 256, shared_tokens=8192),
        "long": Workload(12, 12, 32768, 512),
        "turns": Workload(24, 2, 16384, 32, turns=3),
    },
}


def resize(workloads: Mapping[str, Workload], **sizes: int | None) -> dict[str, Workload]:
    """Requests that all ran at once still do when there are more of them."""
    changes = {name: size for name, size in sizes.items() if size is not None}
    resized = {}
    for name, workload in workloads.items():
        if workload.concurrency == workload.requests:
            workload = replace(workload, concurrency=changes.get("requests", workload.requests))
        resized[name] = replace(workload, **changes)
    return resized


class Prompt(NamedTuple):
    tokens: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Corpus:
    """In one server's tokens."""

    text: Sequence[int]
    copy_cue: Sequence[int]


def build_turns(workload: Workload, corpus: Corpus, seed: int, run: int) -> list[list[Prompt]]:
    """`seed` picks the text and lengths. `run` picks the first few tokens, so no earlier run is a hit."""
    seeded, fresh = random.Random(seed), random.Random(run)
    words = sorted(set(corpus.text))

    def passage(length: int) -> list[int]:
        start = seeded.randrange(len(corpus.text))
        return [corpus.text[(start + at) % len(corpus.text)] for at in range(length)]

    def unseen(tokens: list[int]) -> list[int]:
        return [*fresh.choices(words, k=FRESH_TOKENS), *tokens[FRESH_TOKENS:]][: len(tokens)]

    def quoting(length: int) -> list[int]:
        source = passage(length)
        ending = [*corpus.copy_cue, *source[FRESH_TOKENS : FRESH_TOKENS + COPY_START]][-length:]
        return source[: length - len(ending)] + ending

    def lengths(mean: int) -> list[int]:
        draws = [min(seeded.lognormvariate(0, workload.spread), MAX_SPREAD) for _ in range(workload.requests)]
        # Rounding the running sum keeps the total exact.
        scale = (mean - 1) * workload.requests / math.fsum(draws)
        ends = [round(scale * total) for total in accumulate(draws, initial=0)]
        return [1 + end - start for start, end in pairwise(ends)]

    shared = unseen(passage(workload.shared_tokens))
    own = [(quoting if workload.quotes else passage)(length) for length in lengths(workload.input_tokens)]
    prompts = [shared + (tokens if shared else unseen(tokens)) for tokens in own]
    turns = [list(map(Prompt, prompts, lengths(workload.output_tokens)))]
    while len(turns) < workload.turns:
        # Text stands in for the answer and the next question, so every server gets the same prompts.
        turns.append([Prompt(tokens + passage(2 * answer), answer) for tokens, answer in turns[-1]])
    return turns
