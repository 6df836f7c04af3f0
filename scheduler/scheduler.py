"""Continuous batching. There is no prefill or decode phase: a step spends a token budget on the difference
between the tokens that each sequence knows and those it has computed, running sequences first."""

from array import array
from bisect import insort
from collections import deque
from collections.abc import Collection
from collections.abc import Sequence as Many
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from ..configs.budget import SHORT_ROW
from ..configs.retention import PAGE_TOKENS, Retention
from ..configs.sampling import FinishReason
from .cache import PageCache, Room
from .drafts import Drafter
from .groups import Group, find_groups
from .queue import WaitingQueue
from .sequence import Sequence
from .step import LAST_SAMPLED, Progress, Score, Step

EDITS_A_STEP = 1 << 13  # a cached prompt takes none of the token budget, but its pages take the host's time

# (sequence, its tokens in this step, its length after them, how many of them are sampled from)
Row = tuple[Sequence, Many[int], int, int]


@dataclass(frozen=True)
class SchedulerLimits:
    lanes: tuple[Retention, ...]
    pages: int
    max_rows: int
    max_tokens: int  # at least max_rows
    prefix_caching: bool = True
    min_shared_reads: int | None = None  # None turns shared-prefix groups off
    max_draft_rows: int = 0
    seals_pages: bool = False  # a page can be read only once it is full, and never changes after


class Launched(NamedTuple):
    number: int
    rows: list[Row]
    scores: list[Score]
    drafts: int


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.cache = PageCache(limits.lanes, limits.pages, limits.max_tokens, limits.prefix_caching, limits.seals_pages)
        self.drafter = Drafter(limits.max_draft_rows)
        self.sequences: dict[int, Sequence] = {}
        self.waiting = WaitingQueue(lambda sequence: self.cache.lookup(sequence).tokens)
        self.running: list[Sequence] = []  # by priority, then age; the last is preempted first
        self.launched: deque[Launched] = deque()  # scheduled, and not yet committed
        self.preemptions = self.computed_tokens = 0
        self.queried_tokens = self.device_hit_tokens = self.host_hit_tokens = 0
        self._free_slots = list(reversed(range(limits.max_rows)))
        self._arrivals = count()
        self._step = 0
        self._refused: tuple[Sequence, int] | None = None  # and the pages that it found too few
        self._admissions: list[tuple[int, int]] = []
        self._grouped: tuple[Many[Sequence], list[Group]] = (), []

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.sequences[sequence.id] = sequence
        self.waiting.add(sequence)

    def abort(self, request: int) -> None:
        if sequence := self.sequences.pop(request, None):
            if sequence.slot < 0:
                self.waiting.sequences.remove(sequence)
            else:
                self._evict(sequence)

    @property
    def needs_results(self) -> bool:
        """Whether launched steps must be committed before the next is scheduled: drafts need the last token."""
        return bool(self.launched and (self.launched[-1].drafts or self.drafter.counts(self.running)))

    def schedule(self) -> Step:
        self._step += 1
        self.cache.index.unwritten.clear()
        rows: list[Row] = []
        preemptions = self.preemptions
        budget, behind = self._continue_running(rows)
        # Nothing is admitted past a prompt that is under way, so requests with one prefix compute it once.
        if preemptions == self.preemptions and all(sequence.loading for sequence in behind):
            self._admit_waiting(rows, budget, behind)
        return self._build(rows, sum(map(self.cache.owed, behind)))

    def commit(self, sampled: list[int], broken: Collection[int] = (), seconds: float = 0.0) -> Progress:
        """Takes the oldest launched step's tokens, one for each sample. A negative token fails its row, as
        does a request in `broken`."""
        number, rows, scores, drafts = self.launched.popleft()
        progress, cursor = Progress(), 0
        for score in scores:
            sequence = self.sequences.get(score.request)
            if sequence and sequence.admitted_at <= number and score.request not in broken:
                sequence.scored += len(score.targets)
                progress.scored.append(score.request)
        observe = self.drafter.observe if len(rows) <= self.drafter.max_rows else None
        for sequence, inputs, end, samples in rows:
            first, cursor = cursor, cursor + samples
            if sequence.admitted_at > number:
                continue
            if not sequence.started:
                self._start(sequence, progress)
            new = sampled[first:cursor]
            if samples > 1:
                new = self._verify(sequence, inputs[1:], new)
            if (new and new[-1] < 0) or sequence.id in broken:
                self._finish(sequence, "error", progress)
            elif new:
                sequence.tokens.extend(new)
                progress.tokens[sequence.id] = new
                if sequence.sampling.logprobs is not None:
                    progress.first_sample[sequence.id] = first
                if new[-1] in sequence.stop_ids:
                    self._finish(sequence, "stop", progress)
                elif len(sequence.tokens) == sequence.limit:
                    self._finish(sequence, "length", progress)
                elif observe:
                    observe(sequence, len(new))
                else:
                    sequence.echo_length = 0
            elif end == sequence.limit:  # a prompt that was only scored
                self._finish(sequence, "length", progress)
        if seconds:
            self._learn_costs(rows, drafts, seconds)
        return progress

    def finish_transfer(self, transfer: int, seconds: float | None) -> None:
        self.cache.offload.finish(transfer, seconds)
        self._refused = None
        if sequence := self.cache.parked.pop(transfer, None):
            sequence.loading = False
            if seconds is None:
                self._requeue(sequence)
                sequence.cached = sequence.cached if sequence.started else None

    def _continue_running(self, rows: list[Row]) -> tuple[int, list[Sequence]]:
        """Returns the budget that is left, and the sequences that still have known tokens to compute."""
        running, behind = self.running, []
        drafts = [] if self.launched else self.drafter.counts(running)
        spare = self.limits.max_tokens - len(running)  # after one token for each
        for index, sequence in enumerate(running):  # preemption shortens the list from its end
            start, known = sequence.computed, sequence.known
            if start == known or (known == sequence.limit and start >= sequence.prompt_length):
                continue  # its last token is on its way
            if start + 1 == known and sequence.prompt_length <= start < sequence.capacity and not drafts:
                # The common row: one more token in a page that it has.
                token = sequence.tokens[start] if start < len(sequence.tokens) else LAST_SAMPLED
                rows.append((sequence, (token,), known, 1))
                sequence.computed, sequence.known = known, known + 1
                continue
            if sequence.loading:
                behind.append(sequence)
                continue
            end = min(known, start + 1 + spare)
            guesses = min(drafts[index], spare) if drafts and start + 1 == known else 0
            if self.limits.seals_pages:  # a draft that may be rejected must not be the one to fill a page
                guesses = min(guesses, (PAGE_TOKENS - 2 - start) % PAGE_TOKENS)
            while (room := self._add_row(rows, sequence, end, guesses)) is Room.NONE:
                if guesses:
                    guesses = 0
                else:
                    self.preemptions += 1
                    self._requeue(running[-1])
                    if sequence.slot < 0:
                        break
            if room is Room.NOW:
                spare -= end + guesses - start - 1
            if sequence.slot >= 0 and (room is Room.SOON or end < known):
                behind.append(sequence)
        return spare, behind

    def _admit_waiting(self, rows: list[Row], budget: int, behind: list[Sequence]) -> None:
        cache = self.cache
        while self.waiting.sequences and self._free_slots and budget and len(cache.edits) < EDITS_A_STEP:
            sequence = self.waiting.first(self._step)
            if self._refused and self._refused[0] is sequence and self._refused[1] >= cache.available:
                return
            # A page for each running sequence, or the newcomer would soon be preempted again.
            reserved = sum(map(cache.owed, behind)) + len(self.running) * len(cache.lanes)
            queue = islice(self.waiting.sequences, len(self._free_slots))
            if (room := cache.admit(sequence, self._free_slots[-1], reserved, queue)) is not Room.NOW:
                self._refused = (sequence, cache.available) if room is Room.NONE else None
                return
            del self.waiting.sequences[0], self._free_slots[-1]
            insort(self.running, sequence, key=lambda other: (other.priority, other.arrival))
            sequence.admitted_at = self._step
            self._admissions.append((sequence.slot, sequence.id))
            start, end = sequence.computed, min(sequence.known, sequence.computed + budget)
            if sequence.loading:
                behind.append(sequence)
            elif self._add_row(rows, sequence, end, 0) is Room.NOW and end == len(sequence.tokens):
                budget -= end - start
            else:
                behind.append(sequence)
                return

    def _add_row(self, rows: list[Row], sequence: Sequence, end: int, guesses: int) -> Room:
        if (room := self.cache.extend(sequence, end + guesses)) is Room.NOW:
            inputs = sequence.tokens[sequence.computed : end] or array("i", [LAST_SAMPLED])
            samples = 1 + guesses if end == sequence.known < sequence.limit else 0
            if guesses:
                inputs += self.drafter.draft(sequence, guesses)
            rows.append((sequence, inputs, end + guesses, samples))
            sequence.computed = end + guesses
            sequence.known += samples
        return room

    def _build(self, rows: list[Row], promised: int) -> Step:
        rows.sort(key=lambda row: len(row[1]))
        sequences, inputs, lengths, samples = zip(*rows, strict=True) if rows else ((), (), (), ())
        counts = np.fromiter(map(len, inputs), np.int32, len(rows))
        tokens = array("i")
        scores = []
        for sequence, row_inputs, end, _ in rows:
            if sequence.scoring_from < end:
                scores += self._score(sequence, len(tokens) - (end - len(row_inputs)), end)
            tokens.extend(row_inputs)
        step = Step(
            slots=np.array([sequence.slot for sequence in sequences], np.int32),
            counts=counts,
            lengths=np.array(lengths, np.int32),
            samples=np.array(samples, np.int32),
            tokens=np.frombuffer(tokens, np.int32),
            admissions=self._admissions,
            page_edits=self.cache.edits,
            copies=self.cache.copies,
            scores=scores,
            transfers=self.cache.offload.plan(promised),
        )
        self._admissions, self.cache.edits, self.cache.copies = [], [], []
        step.groups = self._groups(sequences[: counts.searchsorted(SHORT_ROW, "right")], step)
        self.computed_tokens += len(tokens)
        if rows:
            drafts = int(step.samples.sum()) - int(np.count_nonzero(step.samples))
            self.launched.append(Launched(self._step, rows, scores, drafts))
        return step

    def _score(self, sequence: Sequence, token_of_position_0: int, end: int) -> list[Score]:
        start, end = sequence.scoring_from, min(end, sequence.prompt_length - 1)
        if start >= end:
            return []
        sequence.scoring_from = end
        targets = np.array(sequence.tokens[start + 1 : end + 1], np.int32)
        return [Score(sequence.id, token_of_position_0 + start, targets, sequence.sampling.prompt_logprobs or 0)]

    def _groups(self, short: Many[Sequence], step: Step) -> list[Group]:
        """Groups stay valid as their rows advance, so they are found again only when the rows change."""
        if self.limits.min_shared_reads is not None and short != self._grouped[0]:
            pages = ((step.lengths - step.counts) // PAGE_TOKENS).tolist()
            paths = [sequence.path[1 : depth + 1] for sequence, depth in zip(short, pages, strict=False)]
            self._grouped = short, find_groups(paths, self.limits.min_shared_reads)
        return self._grouped[1]

    def _verify(self, sequence: Sequence, drafts: Many[int], sampled: list[int]) -> list[int]:
        """A draft stands exactly when it is the token that was sampled in its place."""
        stood = 0
        while stood < len(drafts) and drafts[stood] == sampled[stood] and drafts[stood] not in sequence.stop_ids:
            stood += 1
        sequence.computed -= len(drafts) - stood
        sequence.known -= len(drafts) - stood
        self.drafter.drafted += len(drafts)
        self.drafter.accepted += stood
        return sampled[: stood + 1]

    def _learn_costs(self, rows: list[Row], drafts: int, seconds: float) -> None:
        if len(rows[-1][1]) > SHORT_ROW:
            tokens = sum(len(row[1]) for row in rows)
            self.cache.offload.token_seconds = min(self.cache.offload.token_seconds, seconds / tokens)
        else:
            self.drafter.time_step(len(rows), drafts, seconds)

    def _start(self, sequence: Sequence, progress: Progress) -> None:
        sequence.started = True
        progress.started[sequence.id] = cached = sequence.cached or 0
        self.queried_tokens += sequence.prompt_length
        self.device_hit_tokens += cached - sequence.restored
        self.host_hit_tokens += sequence.restored

    def _finish(self, sequence: Sequence, reason: FinishReason, progress: Progress) -> None:
        progress.finished[sequence.id] = reason
        del self.sequences[sequence.id]
        self._evict(sequence, failed=reason == "error")

    def _requeue(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting.add(sequence)

    def _evict(self, sequence: Sequence, failed: bool = False) -> None:
        self.cache.release(sequence, failed)
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self._refused = None
        sequence.leave_device()
