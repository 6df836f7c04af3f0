"""Which rows of an MLA model expand their latents into keys and values. The others attend to the latents."""

import math
from typing import NamedTuple

import numpy as np

from ..configs.architecture import Architecture
from ..configs.budget import SHORT_ROW
from ..configs.layout import CacheLayout
from ..configs.retention import UNBOUNDED


class ExpandedRow(NamedTuple):
    first_token: int
    tokens: int
    slot: int
    length: int


class ExpansionRule(NamedTuple):
    """The default expands nothing."""

    min_tokens: int = UNBOUNDED  # in a row, from which expanding takes fewer multiplications
    min_pairs: int = 0  # a row's tokens times its length, from which that is worth the row's own launches

    @classmethod
    def find(cls, model: Architecture, layout: CacheLayout, min_triples: int) -> "ExpansionRule":
        """`min_triples` is the backend's `min_expanded_triples`."""
        if model.latent is None or not all(lane.is_full for lane in layout.lanes):
            return cls()
        shape, expanded = layout.layers[0].shape, model.latent.nope_dim + model.latent.value_dim
        if (saved_by_pair := 2 * shape.value_dim - expanded) <= 0:
            return cls()
        return cls(max(SHORT_ROW + 1, -(-shape.value_dim * expanded // saved_by_pair)), min_triples // shape.heads)

    @property
    def longest_unexpanded_prompt(self) -> int:
        return max(self.min_tokens - 1, math.isqrt(self.min_pairs))

    def first_row(self, counts: np.ndarray, lengths: np.ndarray) -> int:
        """Rows are in order of their counts, and only the last ones can be expanded: those that gain most together."""
        first = int(counts.searchsorted(self.min_tokens))
        if first == len(counts):
            return first
        gains = counts[first:].astype(np.int64) * lengths[first:] - self.min_pairs
        gains_of_last_rows = np.append(0, gains[::-1].cumsum())
        return len(counts) - int(gains_of_last_rows.argmax())
