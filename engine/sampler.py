"""The host's half of sampling: turns each row's settings and history into arrays for the runner."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from ..configs.errors import OctavoError
from ..scheduler.step import Step
from .constraints import Bias, Constraints, PromptTokens
from .grammar.matcher import Matcher
from .messages import Request

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature would overflow
NO_LOGPROBS = -1
Shared = TypeVar("Shared", Bias, PromptTokens)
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
        self._known: dict[int, Request] = {}
        self._matchers: dict[int, Matcher] = {}
        self._constraints: dict[int, Constraints] = {}  # of the requests that have been admitted
        self._shared: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by the id of its source
        self._slots = np.zeros(slots, _SLOT_FIELDS)
        self._requests = [-1] * slots
        self.failures: dict[int, OctavoError] = {}  # requests whose grammar gave up

    def add(self, request: Request, matcher: Matcher | None) -> None:
        self._known[request.id] = request
        if matcher:
            self._matchers[request.id] = matcher

    def remove(self, request: int) -> None:
        self._known.pop(request, None)
        self._matchers.pop(request, None)
        self._constraints.pop(request, None)

    def admit(self, admissions: Sequence[tuple[int, int]]) -> None:
        for slot, request in admissions:
            sampling = self._known[request].sampling
            if (sampling.penalizes or sampling.logit_bias or sampling.min_tokens) and request not in self._constraints:
                self._constraints[request] = Constraints(
                    sampling,
                    self._share(Bias, sampling.logit_bias) if sampling.logit_bias else None,
                    self._share(PromptTokens, self._known[request].prompt)
                    if sampling.repetition_penalty != 1
                    else None,
                )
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
        if not (self._constraints or self._matchers):
            return False
        return any(
            request in self._matchers or (request in self._constraints and self._constraints[request].needs_history)
            for request in map(self._requests.__getitem__, step.slots.tolist())
        )

    def advance(self, tokens: Mapping[int, list[int]]) -> None:
        for states in (self._constraints, self._matchers):
            for request in states.keys() & tokens.keys() if states else ():
                states[request].advance(tokens[request])

    def try_drafts(self, step: Step) -> list[Matcher]:
        """Asks for the masks that follow the step's drafts. Returns every matcher whose masks the step needs."""
        matchers = []
        for request, _, drafts in self._sampled_rows(step) if self._matchers else ():
            if matcher := self._matchers.get(request):
                matchers.append(matcher)
                if drafts:
                    matcher.try_drafts(drafts)
        return matchers

    def dead_end(self, request: int) -> OctavoError | None:
        """Why no token could follow the request's last drafts, if its grammar is the cause."""
        return self._matchers[request].dead_end if request in self._matchers else None

    def plan(self, step: Step) -> Picks:
        """A row whose matcher is not ready gets no mask, so its token must be dropped."""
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
            picks.extras |= self._edits(step)
        if self._matchers:
            picks.extras |= self._masks(step)
        return picks

    def alternatives(self, request: int) -> int:
        return self._known[request].sampling.logprobs or 0

    def _share(self, kind: type[Shared], source: Any) -> Shared:
        """A request's choices hold the very same prompt and `logit_bias`, which are so converted once."""
        if (shared := self._shared.get(id(source))) is None:
            shared = self._shared[id(source)] = kind(source, self._vocab_size)
        return shared

    def _sampled_rows(self, step: Step) -> Iterator[tuple[int, range, list[int]]]:
        """The request, the samples and the drafts of each row that is sampled from."""
        sample = token = 0
        for slot, count, samples in zip(
            *(part.tolist() for part in (step.slots, step.counts, step.samples)), strict=True
        ):
            sample, token = sample + samples, token + count
            if samples:
                drafts = step.tokens[token - samples + 1 : token].tolist() if samples > 1 else []
                yield self._requests[slot], range(sample - samples, sample), drafts

    def _edits(self, step: Step) -> dict[str, np.ndarray]:
        edits, edited, penalized, biased = [], [], [], []
        biases: dict[Bias, int] = {}
        for request, samples, drafts in self._sampled_rows(step):
            if (constraints := self._constraints.get(request)) is None:
                continue
            if constraints.has_edits:
                edits += [constraints.edits(drafts[:stood]) for stood in range(len(samples))]
                edited += samples
            if (prompt := constraints.prompt) and prompt.bits is not None:
                penalized += [(sample, prompt.bits, constraints.sampling.repetition_penalty) for sample in samples]
            if (bias := constraints.bias) and bias.row is not None:
                biased += [(sample, biases.setdefault(bias, len(biases))) for sample in samples]
        extras = {}
        if any(len(edit.tokens) for edit in edits):
            tokens, extras["edit_divisor"], extras["edit_shift"] = map(np.concatenate, zip(*edits, strict=True))
            starts = np.array(edited, np.int32) * self._vocab_size
            extras["edit_places"] = starts.repeat([len(edit.tokens) for edit in edits]) + tokens
        if penalized:
            samples, bits, divisors = zip(*penalized, strict=True)
            extras["penalized_samples"], extras["prompt_bits"] = np.array(samples, np.int32), np.array(bits)
            extras["prompt_divisor"] = np.array(divisors, np.float32)
        if biased:
            extras["biased_samples"], extras["bias_of_sample"] = np.array(biased, np.int32).T
            extras["bias_rows"] = np.array([bias.row for bias in biases])
        return extras

    def _masks(self, step: Step) -> dict[str, np.ndarray]:
        masks, masked = [], []
        for request, samples, drafts in self._sampled_rows(step):
            if (matcher := self._matchers.get(request)) and matcher.ready:
                try:
                    masks.append(matcher.allowed(len(drafts)))
                    masked += samples
                except OctavoError as error:
                    self.failures[request] = error
        return {"masks": np.concatenate(masks), "masked_samples": np.array(masked, np.int32)} if masks else {}


def _mix(bits: Any) -> Any:
    """SplitMix64, of an int or a uint64 array."""
    bits = (bits + 0x9E3779B97F4A7C15) & _MASK_64
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return bits ^ (bits >> 31)
