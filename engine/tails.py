"""The 4-bit format's open pages, where tokens gather exactly until the page is full and gets sealed."""

from itertools import count

import numpy as np
from torch import Tensor

from ..configs.budget import BatchLimits
from ..configs.layout import CacheLayout
from ..configs.retention import PAGE_TOKENS, pages_for
from ..kernels.backend import ExactParts, Region
from ..scheduler.step import Step
from .device import Device


class Tails:
    """They have the last page table. A slot's open page alternates between two of its own."""

    def __init__(self, layout: CacheLayout, limits: BatchLimits, device: Device) -> None:
        assert layout.tails is not None
        self._layout, self._layers = layout, layout.tails.layers
        self._arena = device.allocate(layout.tail_bytes(*limits)).view(-1, layout.tails.page_bytes)
        self._open = list(range(0, 2 * limits.rows, 2))

    def exact_parts(self, layer: int, arena: Tensor, page_tables: Tensor) -> ExactParts:
        first_token = self._layout.first_tokens[layer]
        return ExactParts(
            tail=Region(self._layers[layer], self._arena, page_tables[-1]),
            first_token=Region(first_token, arena, page_tables[first_token.lane]),
        )

    def page_edits(self, step: Step) -> list[tuple[int, int, int, int]]:
        """An exact page for each page that the step begins."""
        table, edits, scratch = len(self._layout.lanes), [], count(2 * len(self._open))
        first, stop = -(-(step.lengths - step.counts) // PAGE_TOKENS), -(-step.lengths // PAGE_TOKENS)
        for row in np.flatnonzero(first < stop).tolist():
            slot, last = int(step.slots[row]), pages_for(int(step.lengths[row])) - 1
            self._open[slot] ^= 1
            edits += [(table, slot, index, next(scratch)) for index in range(first[row], last)]
            edits.append((table, slot, last, self._open[slot]))
        return edits
