"""What a request's history does to its logits: penalties, biases and `min_tokens`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..configs.sampling import Sampling

WIDE_SHARE = 8  # past one token in so many, a vocabulary-wide row costs less than a list
_NO_TOKENS = np.empty(0, np.int32)


class Edits(NamedTuple):
    """A logit is divided by `divisor` if positive and multiplied if not, and then `shift` is added."""

    tokens: np.ndarray  # distinct
    divisor: np.ndarray
    shift: np.ndarray


class Bias:
    """A `logit_bias` as arrays, which a request's choices share. It is either a list or a `row`."""

    def __init__(self, source: Mapping[int, float], vocab_size: int) -> None:
        self.source = source
        self.tokens = np.fromiter(source.keys(), np.int32, len(source))
        self.shift = np.fromiter(source.values(), np.float32, len(source))
        self.row: np.ndarray | None = None
        if len(source) * WIDE_SHARE > vocab_size:
            self.row = np.zeros(vocab_size, np.float32)
            self.row[self.tokens] = self.shift
            self.tokens, self.shift = _NO_TOKENS, np.empty(0, np.float32)


class PromptTokens:
    """A prompt's distinct tokens, which a request's choices share. They are either a list or a bitmask, `bits`."""

    def __init__(self, source: Sequence[int], vocab_size: int) -> None:
        self.source = source
        present = np.zeros(-(-vocab_size // 32) * 32, np.bool_)
        present[np.asarray(source, np.intp)] = True
        self.tokens = np.flatnonzero(present).astype(np.int32)
        self.bits: np.ndarray | None = None
        if len(self.tokens) * WIDE_SHARE > vocab_size:
            self.tokens, self.bits = _NO_TOKENS, np.packbits(present, bitorder="little").view(np.int32)

    def has_bit(self, token: int) -> bool:
        return self.bits is not None and bool(self.bits[token // 32] >> token % 32 & 1)


class Constraints:
    """Kept on the host as a short list of the tokens concerned, and not as a vocabulary-wide row of counts.

    A wide `bias.row` or `prompt.bits` is not in the list: the device applies it apart.
    """

    def __init__(self, sampling: Sampling, bias: Bias | None, prompt: PromptTokens | None) -> None:
        """`prompt` is given if there is a repetition penalty."""
        self.sampling, self.bias, self.prompt = sampling, bias, prompt
        self._generated = 0
        self._in_output: set[int] = set()
        stops = np.array(sampling.stop_ids if sampling.min_tokens else (), np.int32)
        # `_edits` starts with these, in order. Later tokens follow at `_places`, and there is room for more.
        self._first = first = np.unique(np.concatenate([stops, *(part.tokens for part in (bias, prompt) if part)]))
        self._places: dict[int, int] = {}
        self._count = len(first)
        self._edits = Edits(first, np.ones(len(first), np.float32), np.zeros(len(first), np.float32))
        self._stop_places = first.searchsorted(stops)
        if bias:
            self._edits.shift[first.searchsorted(bias.tokens)] = bias.shift
        if prompt:
            self._edits.divisor[first.searchsorted(prompt.tokens)] = sampling.repetition_penalty

    @property
    def needs_history(self) -> bool:
        """Whether the last token must reach the host before the next can be sampled."""
        return self.sampling.penalizes or self._generated < self.sampling.min_tokens

    @property
    def has_edits(self) -> bool:
        return self.needs_history or bool(self.bias and self.bias.row is None)

    def advance(self, tokens: Sequence[int]) -> None:
        self._generated += len(tokens)
        if self.sampling.penalizes:
            self._place(tokens)
            self._penalize(self._edits, tokens, self._in_output)

    def edits(self, drafts: Sequence[int]) -> Edits:
        """For the token that follows the output so far and these drafts."""
        too_early = self._generated + len(drafts) < self.sampling.min_tokens
        drafts = drafts if self.sampling.penalizes else ()
        self._place(drafts)
        (tokens, divisor, shift), count = self._edits, self._count
        edits = Edits(tokens[:count], divisor[:count], shift[:count])
        if drafts or too_early:
            edits = Edits(*map(np.copy, edits))
            self._penalize(edits, drafts, self._in_output.intersection(drafts))
            edits.shift[self._stop_places if too_early else []] = -np.inf
        return edits

    def _penalize(self, edits: Edits, tokens: Sequence[int], seen: set[int]) -> None:
        sampling = self.sampling
        for token in tokens:
            place = self._places[token]
            if self.prompt and not self.prompt.has_bit(token):
                edits.divisor[place] = sampling.repetition_penalty
            edits.shift[place] -= sampling.frequency_penalty + sampling.presence_penalty * (token not in seen)
            seen.add(token)

    def _place(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if token in self._places:
                continue
            place = int(self._first.searchsorted(np.int32(token)))
            if place == len(self._first) or self._first[place] != token:
                place, self._count = self._count, self._count + 1
                if place == len(self._edits.tokens):
                    columns = zip(self._edits, (0, 1, 0), strict=True)
                    self._edits = Edits(*(np.pad(old, (0, place + 16), constant_values=fill) for old, fill in columns))
                self._edits.tokens[place] = token
            self._places[token] = place
