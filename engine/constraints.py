"""What a request's history does to its logits: penalties, biases, `min_tokens` and its grammar."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..configs.sampling import Sampling
from .grammar import Matcher


class Edits(NamedTuple):
    """A logit is divided by `divisor` if positive and multiplied if not, and then `shift` is added."""

    tokens: np.ndarray  # distinct
    divisor: np.ndarray
    shift: np.ndarray


class Constraints:
    """Kept on the host as a short list of the tokens concerned, and not as a vocabulary-wide row of counts."""

    def __init__(self, prompt: Sequence[int], sampling: Sampling, matcher: Matcher | None) -> None:
        self.sampling, self.matcher = sampling, matcher
        self._generated = 0
        self._in_output: set[int] = set()
        self._places: dict[int, int] = {}  # of each token in `_edits`, which has room to grow
        self._edits = Edits(np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, np.float32))
        self._stop_places = self._place(sampling.stop_ids if sampling.min_tokens else ())
        places = self._place(list(sampling.logit_bias))
        self._edits.shift[places] = list(sampling.logit_bias.values())
        places = self._place(list(set(prompt)) if sampling.repetition_penalty != 1 else ())
        self._edits.divisor[places] = sampling.repetition_penalty

    @property
    def needs_history(self) -> bool:
        """Whether the last token must reach the host before the next can be sampled."""
        return self.sampling.penalizes or self.matcher is not None or self._generated < self.sampling.min_tokens

    @property
    def has_edits(self) -> bool:
        return bool(self.sampling.penalizes or self.sampling.logit_bias) or self._generated < self.sampling.min_tokens

    def advance(self, tokens: Sequence[int]) -> None:
        self._generated += len(tokens)
        if self.sampling.penalizes:
            self._place([token for token in tokens if token not in self._places])
            self._penalize(self._edits, tokens, self._in_output)
        if self.matcher:
            for token in tokens:
                self.matcher.advance(token)

    def edits(self, drafts: Sequence[int]) -> Edits:
        """For the token that follows the output so far and these drafts."""
        too_early = self._generated + len(drafts) < self.sampling.min_tokens
        drafts = drafts if self.sampling.penalizes else ()
        self._place(drafts)
        (tokens, divisor, shift), count = self._edits, len(self._places)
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
            edits.divisor[place] = sampling.repetition_penalty
            edits.shift[place] -= sampling.frequency_penalty + sampling.presence_penalty * (token not in seen)
            seen.add(token)

    def _place(self, tokens: Sequence[int]) -> list[int]:
        if not tokens:
            return []
        places = [self._places.setdefault(token, len(self._places)) for token in tokens]
        if (count := len(self._places)) > len(self._edits.tokens):
            columns = zip(self._edits, (0, 1, 0), strict=True)
            self._edits = Edits(*(np.pad(column, (0, count), constant_values=fill) for column, fill in columns))
        self._edits.tokens[places] = tokens
        return places
