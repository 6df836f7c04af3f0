"""Continuous batching. There is no prefill or decode phase: a step spends a token budget on the difference between
the tokens that each sequence knows and those it has computed. Sequences that lack only their last token come first."""

from array import array
from collections import deque
from collections.abc import Collection
from collections.abc import Sequence as Many
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..configs.budget import SHORT_ROW
from ..configs.retention import PAGE_TOKENS, Retention
from ..configs.sampling import FinishReason
from .cache import PageCache, Room
from .drafts import Drafter
from .groups import Group, find_groups
from .pacing import Pacer, PromptBudget
from .queue import order
from .roster import Roster
from .sequence import Sequence
from .step import LAST_SAMPLED, Progress, Score, Step
from .tenants import Tenant

MOST_REFUSALS = 4  # in a tenant's turn, as each costs a search of the cache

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
        self.roster = Roster(self.cache, limits.max_rows, limits.max_tokens)
        self.running = self.roster.running
        self.pacer = Pacer(limits.max_tokens)
        self.launched: deque[Launched] = deque()  # scheduled, and not yet committed
        self.computed_tokens = self.queried_tokens = self.device_hit_tokens = self.host_hit_tokens = 0
        self._step = 0
        self._grouped: tuple[Many[Sequence], list[Group]] = (), []

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.id] = sequence
        self.roster.add(sequence)

    def abort(self, request: int) -> None:
        if sequence := self.sequences.pop(request, None):
            self.roster.remove(sequence)

    @property
    def preemptions(self) -> int:
        return self.roster.preemptions

    @property
    def needs_results(self) -> bool:
        """Whether launched steps must be committed before the next is scheduled: drafts need the last token."""
        return bool(self.launched and (self.launched[-1].drafts or self.drafter.counts(self.running)))

    def schedule(self) -> Step:
        self._step += 1
        self.cache.index.unwritten.clear()
        self.roster.begin_step(self._step)
        rows: list[Row] = []
        decode_tokens = self._add_decode_rows(rows)
        if self.roster.behind or len(self.running) < len(self.sequences):
            budget = self.pacer.budget(decode_tokens, is_shared=self.roster.tenants.has_light_one)
            with_prompts = {self.roster.tenants.of(sequence) for sequence in self.roster.behind}
            for tenant in self.roster.tenants.in_turn():
                if budget.spent < budget.most and (tenant in with_prompts or self.roster.may_admit(tenant)):
                    self._add_prompt_rows(rows, tenant, budget)
        return self._build(rows)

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
        if sequence := self.cache.parked.pop(transfer, None):
            sequence.loading = False
            if seconds is None:
                self.roster.requeue(sequence)
                sequence.cached = sequence.cached if sequence.started else None

    def _add_decode_rows(self, rows: list[Row]) -> int:
        """Returns their tokens, and lists every other sequence that has work to do as behind."""
        self.roster.behind = behind = []
        drafts = [] if self.launched else self.drafter.counts(self.running)
        spare, drafted = self.limits.max_tokens - len(self.running), 0  # after one token for each
        for index, sequence in enumerate(self.running):
            start, known = sequence.computed, sequence.known
            if start == known or (known == sequence.limit and start >= sequence.prompt_length):
                continue  # its last token is on its way
            if start + 1 < known or start < sequence.prompt_length or sequence.loading:
                behind.append(sequence)
            elif start < sequence.capacity and not drafts:
                # The common row: one more token in a page that it has.
                token = sequence.tokens[start] if start < len(sequence.tokens) else LAST_SAMPLED
                rows.append((sequence, (token,), known, 1))
                sequence.computed, sequence.known = known, known + 1
            else:
                guesses = min(drafts[index], spare - drafted) if drafts else 0
                if self.limits.seals_pages:  # a draft that may be rejected must not be the one to fill a page
                    guesses = min(guesses, (PAGE_TOKENS - 2 - start) % PAGE_TOKENS)
                if guesses and self._add_row(rows, sequence, known, guesses) is Room.NOW:
                    drafted += guesses
                elif (room := self._add_row(rows, sequence, known, 0)) is Room.NONE:
                    self.roster.note_stuck(sequence, known)
                elif room is Room.SOON:
                    behind.append(sequence)
        return len(rows) + drafted

    def _add_prompt_rows(self, rows: list[Row], tenant: Tenant, budget: PromptBudget) -> None:
        """A tenant's turn: it takes what it can of the budget, for prompts under way and new ones alike."""
        roster, spent_before, spent_on_oldest, refusals = self.roster, budget.spent, 0, 0
        may_admit = roster.may_admit(tenant)
        prompts, oldest = self._prompts_in_order(tenant, budget.most - budget.spent, may_admit)
        for place, sequence in enumerate(prompts):
            if budget.spent >= budget.most:
                break
            if sequence.slot < 0:
                if not may_admit or not roster.may_start(tenant, sequence):
                    continue
                following = (other for other in islice(prompts, place + 1, None) if other.slot < 0)
                if roster.admit(tenant, sequence, following) is not Room.NOW:
                    refusals += 1
                    may_admit = refusals < MOST_REFUSALS
                    continue
                may_admit = roster.may_admit(tenant)
            if sequence.loading:
                continue
            if not (tokens := budget.offer(sequence.tokens_to_compute)):
                may_admit = False  # more admissions would only hold slots
                continue
            end, is_last_chunk = sequence.computed + tokens, tokens == sequence.tokens_to_compute
            if (room := self._add_row(rows, sequence, end, 0)) is Room.NONE:
                roster.note_stuck(sequence, end)
            elif room is Room.NOW:
                budget.spent += tokens
                spent_on_oldest += tokens * (sequence is oldest)
                if is_last_chunk:
                    budget.has_ended_a_prompt = True
                    roster.behind.remove(sequence)
        if spent := budget.spent - spent_before:
            roster.tenants.charge(tenant, spent)
            tenant.oldest_is_due = 2 * spent_on_oldest < spent

    def _prompts_in_order(self, tenant: Tenant, tokens: int, may_admit: bool) -> tuple[list[Sequence], Sequence | None]:
        """The tenant's prompts that may get tokens, and the oldest of them.

        If they need more than `tokens`, the shortest of a priority goes first. So that the oldest cannot starve, it
        goes first after each turn in which it got less than half.
        """
        prompts = [sequence for sequence in self.roster.behind if self.roster.tenants.of(sequence) is tenant]
        if may_admit:
            has_rivals = len(prompts) + len(tenant.waiting.sequences) > 1
            prompts += tenant.waiting.ranked_front(self._step) if has_rivals else tenant.waiting.sequences
        prompts.sort(key=order)
        oldest = prompts[0] if prompts else None
        if sum(sequence.tokens_to_compute for sequence in prompts) > tokens:
            due = {
                sequence for sequence in prompts if sequence.page_wait or (sequence is oldest and tenant.oldest_is_due)
            }
            prompts.sort(key=lambda sequence: (sequence.priority, 0 if sequence in due else sequence.tokens_to_compute))
        return prompts, oldest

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

    def _build(self, rows: list[Row]) -> Step:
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
            admissions=self.roster.admissions,
            page_edits=self.cache.edits,
            copies=self.cache.copies,
            scores=scores,
            transfers=self.cache.offload.plan(self.roster.owed_pages),
        )
        self.roster.admissions, self.cache.edits, self.cache.copies = [], [], []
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
        self.roster.tenants.pass_time(seconds)
        if len(rows[-1][1]) > SHORT_ROW:
            tokens = sum(len(row[1]) for row in rows)
            self.pacer.time_step(tokens, seconds)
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
        self.roster.remove(sequence, failed=reason == "error")
