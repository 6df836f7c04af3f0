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
        self._penalizes = sampling.penalizes
        self._generated = 0
        self._places: dict[int, int] = {}
        self._tokens = np.empty(0, np.int32)
        self._columns = np.empty(
            (3, 0), np.float32
        )  # the bias, whether in the prompt, the count in the output
        self._stop_places = self._place(sampling.stop_ids if sampling.min_tokens else ())
        places = self._place(list(sampling.logit_bias))
        self._columns[0, places] = list(sampling.logit_bias.values())
        places = self._place(list(set(prompt)) if sampling.repetition_penalty != 1 else ())
        self._columns[1, places] = 1

    @property
    def needs_history(self) -> bool:
        """Whether the last token must reach the host before the next can be sampled."""
        return self._penalizes or self.matcher is not None or self._generated < self.sampling.min_tokens

    @property
    def has_edits(self) -> bool:
        return self._penalizes or bool(self.sampling.logit_bias) or self._generated < self.sampling.min_tokens

    def advance(self, tokens: Sequence[int]) -> None:
        self._generated += len(tokens)
        for token in tokens:
            if self._penalizes:
                [place] = self._place([token])
                self._columns[2, place] += 1
            if self.matcher:
                self.matcher.advance(token)

    def edits(self, drafts: Sequence[int]) -> Edits:
        """For the token that follows the output so far and these drafts."""
        sampling = self.sampling
        drafted = self._place(drafts if self._penalizes else ())
        bias, in_prompt, counts = self._columns[:, : len(self._places)]
        if drafted:
            counts = counts + np.bincount(drafted, minlength=len(counts)).astype(np.float32)
        shift = bias - sampling.frequency_penalty * counts - sampling.presence_penalty * np.minimum(counts, 1)
        if self._generated + len(drafts) < sampling.min_tokens:
            shift[self._stop_places] = -np.inf
        divisor = np.where(in_prompt + counts, np.float32(sampling.repetition_penalty), np.float32(1))
        return Edits(self._tokens[: len(shift)], divisor, shift)

    def _place(self, tokens: Sequence[int]) -> list[int]:
        places = [self._places.setdefault(token, len(self._places)) for token in tokens]
        if len(self._places) > len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, len(self._places)))
            self._columns = np.pad(self._columns, ((0, 0), (0, len(self._places))))
        if places:
            self._tokens[places] = tokens
        return places
