"""The graphs that a GPU replays in place of a step's launches, and which of them fits a step.

The forward pass and sampling are separate graphs, so that a grammar's mask can arrive between them. They meet in one
buffer of hidden states, so any forward graph can be followed by the sampling graph that just holds its samples.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..configs.budget import SHORT_ROW, BatchLimits
from ..kernels.backend import Bucket
from ..scheduler.step import Step
from .device import Device
from .staging import Arrays, Graph, Tensors, Work

PADDING_SLOT = -1
MOST_TOKENS = 512  # in a graph. A larger step keeps the GPU busy for longer than its launches take the host.
ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, MOST_TOKENS + 1, 64))
# At these sizes matmuls no longer wait for their weights, so padding costs time, and the steps between sizes are small.
MIXED_TOKEN_COUNTS = (16, 32, 48, *range(64, MOST_TOKENS + 1, 32))


def choose_buckets(limits: BatchLimits, max_draft_rows: int) -> list[Bucket]:
    """Largest first, so that the others fit in the memory that it leaves in the graphs' pool."""
    plain = {Bucket(min(rows, limits.rows), 1) for rows in ROW_COUNTS}
    drafting = {Bucket(min(rows, max_draft_rows), SHORT_ROW) for rows in ROW_COUNTS if max_draft_rows}
    token_counts = {min(tokens, limits.tokens) for tokens in MIXED_TOKEN_COUNTS}
    mixed = {Bucket(min(tokens, limits.rows), tokens) for tokens in token_counts if tokens > SHORT_ROW}
    return sorted(plain | drafting | mixed, key=lambda bucket: (-bucket.tokens, bucket))


class StepGraphs:
    """`hidden` has a row for each token of the largest bucket. The arrays given here are not yet padded."""

    def __init__(self, device: Device, hidden: Tensor) -> None:
        self._device, self._hidden = device, hidden
        self._forward: dict[Bucket, Graph] = {}  # in order of preference: narrow rows, then few of them
        self._sampling: dict[int, Graph] = {}  # by the number of samples, in order

    def capture_forward(self, bucket: Bucket, run_model: Work, tokens: Arrays, plan: Arrays) -> None:
        def work(inputs: Tensors) -> Tensor:
            return self._hidden[: bucket.tokens].copy_(run_model(inputs))

        self._forward[bucket] = Graph(self._device, work, padded(tokens, bucket.tokens) | dict(plan))
        self._forward = dict(sorted(self._forward.items(), key=lambda item: (item[0].width, item[0].rows)))

    def capture_sampling(self, samples: int, draw: Callable[[Tensor, Tensors], Tensor], draws: Arrays) -> None:
        if samples not in self._sampling:
            graph = Graph(self._device, lambda inputs: draw(self._hidden[:samples], inputs), padded(draws, samples))
            self._sampling = dict(sorted([*self._sampling.items(), (samples, graph)]))

    def find_bucket(self, step: Step) -> Bucket | None:
        """None if the step must run eagerly."""
        if step.scores:
            return None
        rows, width, tokens = len(step.slots), int(step.counts[-1]), len(step.tokens)
        for bucket in self._forward:
            if rows <= bucket.rows and width <= bucket.width and tokens <= bucket.tokens:
                return bucket
        return None

    def forward(self, bucket: Bucket, tokens: Arrays, plan: Arrays) -> Tensor:
        """A hidden state for each sample, then padding. It lasts until the next call."""
        return self._forward[bucket](padded(tokens, bucket.tokens) | dict(plan))

    def sample(self, draws: Arrays) -> Tensor | None:
        """The tokens of the last `forward`, then padding. None if no graph holds that many."""
        size = next((size for size in self._sampling if size >= len(draws["slots"])), None)
        return None if size is None else self._sampling[size](padded(draws, size))


def padded(arrays: Arrays, size: int) -> dict[str, np.ndarray]:
    """Each array, filled up to `size` entries with what marks padding or is harmless in it."""
    # The last token is padding if any is, so rows that are kept only as padding count as padding too.
    fillers = {"slots": PADDING_SLOT, "top_p": 1, "keep": size - 1}
    longer = {name: np.full(size, fillers.get(name, 0), array.dtype) for name, array in arrays.items()}
    for name, array in arrays.items():
        longer[name][: len(array)] = array
    return longer
