"""The host's half of sampling: turns each row's settings and history into arrays for the runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..configs.errors import RequestError
from ..configs.sampling import Sampling
from ..scheduler.step import Step
from .constraints import Constraints
from .grammar import Matcher
from .messages import Request

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature would overflow
NO_LOGPROBS = -1
_MASK_64 = (1 << 64) - 1
_SLOT_FIELDS = np.dtype(
    [
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("logprobs", np.int32),
        ("seed", np.uint64),
    ]
)


@dataclass(slots=True)
class Picks:
    """How to sample one step, with an entry for each sample. Only integers and arrays, as in a Step."""

    draws: dict[str, np.ndarray]  # the fields of Draws, and "slots"
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # edits, masks, and whose logprobs to take
    alternatives: int = 0


class Sampler:
    def __init__(self, slots: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._settings: dict[int, Sampling] = {}  # by request
        self._constraints: dict[int, Constraints] = {}
        self._slots = np.zeros(slots, _SLOT_FIELDS)
        self._requests = [-1] * slots
        self.failures: dict[int, str] = {}  # requests whose grammar gave up

    def add(self, request: Request, matcher: Matcher | None) -> None:
        self._settings[request.id] = sampling = request.sampling
        if sampling.penalizes or sampling.logit_bias or sampling.min_tokens or matcher:
            self._constraints[request.id] = Constraints(request.prompt, sampling, matcher)

    def remove(self, request: int) -> None:
        self._settings.pop(request, None)
        self._constraints.pop(request, None)

    def admit(self, admissions: Sequence[tuple[int, int]]) -> None:
        for slot, request in admissions:
            sampling = self._settings[request]
            greedy = min(sampling.temperature, sampling.top_p) < GREEDY_BELOW or sampling.top_k == 1
            self._requests[slot] = request
            self._slots[slot] = (
                0 if greedy else sampling.temperature,
                sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0,
                1 if greedy else sampling.top_p,
                sampling.min_p,
                NO_LOGPROBS if sampling.logprobs is None else min(sampling.logprobs, self._vocab_size),
                _mix(_mix(sampling.seed & _MASK_64) + sampling.choice),
            )

    def needs_history(self, step: Step) -> bool:
        rows = (self._constraints.get(self._requests[slot]) for slot in step.slots.tolist())
        return bool(self._constraints) and any(row and row.needs_history for row in rows)

    def advance(self, tokens: Mapping[int, list[int]]) -> None:
        for request in self._constraints.keys() & tokens.keys() if self._constraints else ():
            try:
                self._constraints[request].advance(tokens[request])
            except RequestError as error:
                self.failures[request] = str(error)

    def plan(self, step: Step) -> Picks:
        slots = step.slots.repeat(step.samples)
        # The position of the token that each sample yields. Noise depends on it, and not on the batch.
        positions = (step.lengths + 1 - step.samples.cumsum()).repeat(step.samples) + np.arange(len(slots))
        rows = self._slots[slots]
        keys = _mix(rows["seed"] + positions.astype(np.uint64)).view(np.int32)
        draws = {name: rows[name] for name in ("temperature", "top_k", "top_p", "min_p")}
        picks = Picks(draws | {"key_low": keys[::2], "key_high": keys[1::2], "slots": slots})
        if len(wanted := np.flatnonzero(rows["logprobs"] != NO_LOGPROBS)):
            picks.extras["logprob_samples"] = wanted.astype(np.int32)
            picks.alternatives = int(rows["logprobs"].max())
        if self._constraints:
            picks.extras |= self._constrain(step)
        return picks

    def alternatives(self, request: int) -> int:
        return self._settings[request].logprobs or 0

    def _constrain(self, step: Step) -> dict[str, np.ndarray]:
        edits, edited, masks, masked = [], [], [], []
        sample = token = 0
        for slot, count, samples in zip(
            *(part.tolist() for part in (step.slots, step.counts, step.samples)), strict=True
        ):
            sample, token, request = sample + samples, token + count, self._requests[slot]
            if not samples or (constraints := self._constraints.get(request)) is None:
                continue
            drafts = step.tokens[token - samples + 1 : token].tolist()
            if constraints.has_edits:
                edits += [constraints.edits(drafts[:stood]) for stood in range(samples)]
                edited += range(sample - samples, sample)
            if constraints.matcher:
                try:
                    masks.append(constraints.matcher.allowed(drafts))
                    masked += range(sample - samples, sample)
                except RequestError as error:
                    self.failures[request] = str(error)
        extras = {}
        if edits:
            tokens, extras["edit_divisor"], extras["edit_shift"] = map(np.concatenate, zip(*edits, strict=True))
            starts = np.array(edited, np.int32) * self._vocab_size
            extras["edit_places"] = starts.repeat([len(edit.tokens) for edit in edits]) + tokens
        if masks:
            extras["masks"], extras["masked_samples"] = np.concatenate(masks), np.array(masked, np.int32)
        return extras


def _mix(bits: Any) -> Any:
    """SplitMix64, of an int or a uint64 array."""
    bits = (bits + 0x9E3779B97F4A7C15) & _MASK_64
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return bits ^ (bits >> 31)
