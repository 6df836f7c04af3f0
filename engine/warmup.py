"""Made-up steps that compile every kernel, find the peak memory and capture the graphs, before any request."""

from collections.abc import Iterator

import numpy as np

from ..configs.budget import SHORT_ROW, BatchLimits
from ..configs.retention import PAGE_TOKENS
from ..configs.sampling import Sampling
from ..kernels.backend import Bucket
from ..models.attention import EXPANDED_KEYS
from ..scheduler.step import Score, Step
from .messages import Request
from .runner import Runner
from .sampler import Picks, Sampler


class WarmUp:
    """Every page-table entry is 0 until the first request, so these steps touch only that page."""

    def __init__(self, runner: Runner, limits: BatchLimits, max_length: int) -> None:
        self._runner, self._limits, self._max_length = runner, limits, max_length

    def run(self, counts: list[int], context: int = 0, grouped: bool = False, heavy: bool = False) -> None:
        step, picks = self._step(counts, context, grouped, heavy)
        self._runner.forward(step)
        self._runner.sample(picks)

    def run_largest(self) -> None:
        """The steps that need the most memory: the longest rows, expanded and not, and the most rows."""
        (rows, tokens), expansion = self._limits, self._runner.model.expansion
        longest = self._fill(tokens, self._max_length)
        self.run(longest, max(EXPANDED_KEYS, expansion.min_pairs // longest[0]), heavy=True)
        if expansion.min_tokens <= longest[0]:
            self.run(self._fill(tokens, expansion.longest_unexpanded_prompt), heavy=True)
        self.run(self._fill(tokens, -(-tokens // rows)), EXPANDED_KEYS, heavy=True)

    def run_like(self, bucket: Bucket) -> None:
        """An eager step that needs about the memory that the bucket's graphs do."""
        self.run(self._fill(bucket.tokens, -(-bucket.tokens // bucket.rows)))

    def run_every_kind(self) -> None:
        for counts, grouped in self._kinds():
            self.run(counts, PAGE_TOKENS, grouped)

    def capture(self, bucket: Bucket) -> None:
        self._runner.capture(bucket, *self._step([1], 0, False, False))

    def _kinds(self) -> Iterator[tuple[list[int], bool]]:
        """A kernel's variant depends on the size class of the step, and on the kinds of row in it."""
        rows, most = self._limits
        for tokens in sorted({min(1 << power, most) for power in range(most.bit_length() + 1)}):
            yield self._fill(tokens, self._max_length), False
            if rows > 2 and tokens > 2:
                yield [1, 1, *self._fill(tokens - 2, self._runner.model.expansion.min_tokens - 1)][:rows], True
            if tokens <= rows * SHORT_ROW:
                yield self._fill(tokens, -(-tokens // rows)), False

    def _fill(self, tokens: int, most: int) -> list[int]:
        whole, rest = divmod(tokens, most := min(most, tokens, self._max_length))
        return ([most] * whole + [rest] * bool(rest))[: self._limits.rows]

    def _step(self, row_counts: list[int], context: int, grouped: bool, heavy: bool) -> tuple[Step, Picks]:
        counts = np.minimum(np.array(sorted(row_counts), np.int32), self._max_length)
        slots, lengths = np.arange(len(counts), dtype=np.int32), np.minimum(counts + context, self._max_length)
        step = Step(slots, counts, lengths, np.ones_like(counts), np.zeros(counts.sum(), np.int32))
        if grouped and lengths[0] > PAGE_TOKENS:
            step.groups = [(slots[:2], PAGE_TOKENS)]
        sampling = Sampling(1, temperature=1, top_p=0.5, logprobs=20 if heavy else None)
        if heavy:
            step.scores = [Score(0, 0, step.tokens, 20)]
        sampler = Sampler(len(slots), self._runner.model.vocab_size)
        sampler.add(Request(0, [], sampling), None)
        sampler.admit([(slot, 0) for slot in range(len(slots))])
        return step, sampler.plan(step)
