"""Which sequences run and which wait: admission to a slot, and preemption."""

from collections.abc import Iterable
from itertools import count, islice

from .cache import PageCache, Room
from .sequence import PageWait, Sequence
from .tenants import Tenant, Tenants

EDITS_A_STEP = 1 << 13  # a cached prompt takes none of the token budget, but its pages take the host's time
ASKING_INTERVAL = 16  # steps after which a refused sequence looks again, as it may now share more pages
OVERTAKING_RATIO = 4  # how much shorter a prompt must be, to pass one of its own tenant that waits for pages


class Roster:
    """Sequences are preempted only between steps, since a row that is in a step cannot be taken out again."""

    def __init__(self, cache: PageCache, slots: int, step_tokens: int) -> None:
        self.cache, self.tenants = cache, Tenants(cache, step_tokens)
        self.running: list[Sequence] = []
        self.behind: list[Sequence] = []  # running, with known tokens that the step being built does not yet compute
        self.admissions: list[tuple[int, int]] = []  # (slot, request), for the step being built
        self.preemptions = 0
        self._free_slots = list(reversed(range(slots)))
        self._arrivals = count()
        self._stuck: dict[Sequence, int] = {}  # running, and the pages that the last step could not give it
        self._just_refused: list[Sequence] = []
        self._claims: dict[Sequence, int] = {}  # waiting, and the pages that were freed for it by preemption
        self._step = 0
        self._spare_pages: int | None = None  # for newcomers, worked out when first needed

    def add(self, sequence: Sequence) -> None:
        """One that has run before keeps its age, and waits as a preempted one does."""
        if sequence.cached is None and not sequence.started:
            sequence.arrival = next(self._arrivals)
        else:
            sequence.page_wait = PageWait(self._step)
        tenant = self.tenants.of(sequence)
        tenant.waiting.add(sequence)
        tenant.least_refusal = None
        self.tenants.note_change()

    def remove(self, sequence: Sequence, failed: bool = False) -> None:
        """From its slot or from the queue. What it computed stays cached, unless it `failed`."""
        tenant = self.tenants.of(sequence)
        if sequence.slot < 0:
            self._leave_queue(tenant, sequence)
            return
        self.cache.release(sequence, failed)
        self.running.remove(sequence)
        tenant.running.remove(sequence)
        self.tenants.note_change()
        self._stuck.pop(sequence, None)
        self._free_slots.append(sequence.slot)
        sequence.leave_device()

    def requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)

    def note_stuck(self, sequence: Sequence, end: int) -> None:
        """The pool had no pages for its row up to `end`. Before the next step it will."""
        self._stuck[sequence] = len(self.cache.new_pages(sequence, end))

    def begin_step(self, step: int) -> None:
        """Preempts for running sequences that are stuck, and then for waiting ones that have a claim."""
        self._step = step
        while self._stuck and sum(self._stuck.values()) > self.cache.available:
            self._preempt([self.tenants.victim_for_growth()])
        self._stuck.clear()
        refused, self._just_refused = self._just_refused, []
        for sequence in refused:
            self._claim_pages(sequence)
        # A claim that has lost its first place could keep out the very sequence that it now waits behind.
        self._claims = {
            each: pages for each, pages in self._claims.items() if self.tenants.of(each).next_waiting is each
        }
        for tenant in self.tenants:
            if (sequence := tenant.next_waiting) and len(self._free_slots) <= self.tenants.slots_kept_from(tenant):
                victim = self.tenants.victim_for_slot(tenant, sequence)
                if victim and not self._awaits_prefix(sequence):
                    self._preempt([victim])
        self._spare_pages = None

    def may_admit(self, tenant: Tenant) -> bool:
        """Whether any of the tenant's waiting sequences could be admitted to this step."""
        if not (tenant.waiting.sequences and self._free_slots) or len(self.cache.edits) >= EDITS_A_STEP:
            return False
        if tenant.least_refusal and self._is_still_refused(tenant.least_refusal):
            return False
        return len(self._free_slots) > self.tenants.slots_kept_from(tenant)

    def may_start(self, tenant: Tenant, sequence: Sequence) -> bool:
        """Whether a waiting sequence is free to ask for pages. It does not look into the cache."""
        first = tenant.waiting.sequences[0]
        if first is not sequence and first.page_wait:
            is_much_smaller = OVERTAKING_RATIO * sequence.tokens_to_compute <= first.tokens_to_compute
            if sequence.priority > first.priority or not is_much_smaller:
                return False
        if sequence.page_wait and self._is_still_refused(sequence.page_wait):
            self._note_refusal(tenant, sequence.page_wait)
            return False
        return not self._awaits_prefix(sequence)

    def admit(self, tenant: Tenant, sequence: Sequence, following: Iterable[Sequence]) -> Room:
        """Gives it a slot and its cached prefix if the result is NOW. `following` would be admitted after it."""
        is_new = sequence.cached is None
        burst = [sequence, *islice(following, len(self._free_slots) - 1)]
        room = self.cache.admit(sequence, self._free_slots[-1], self._reserved_from(sequence), burst)
        if room is Room.NONE:
            wait = sequence.page_wait = sequence.page_wait or PageWait(self._step)
            wait.pages, wait.asks_again_at = self.cache.pages_to_admit(sequence), self._step + ASKING_INTERVAL
            self._note_refusal(tenant, wait)
            self._just_refused.append(sequence)
        elif room is Room.NOW:
            self._leave_queue(tenant, sequence)
            self._free_slots.pop()
            for sequences in (self.running, self.behind, tenant.running):
                sequences.append(sequence)
            sequence.admitted_at, self._spare_pages = self._step, None
            self.admissions.append((sequence.slot, sequence.id))
            for other in self.tenants if is_new else ():  # if returns counted, two could preempt each other for ever
                if (first := other.next_waiting) and first.page_wait:
                    first.page_wait.overtaken += 1
        return room

    @property
    def owed_pages(self) -> int:
        """What the sequences that are behind will soon take."""
        return sum(self.cache.owed(sequence) for sequence in self.behind if sequence.slot >= 0)

    def _reserved_from(self, sequence: Sequence | None) -> int:
        """It includes a page for each running sequence, or a newcomer would soon be preempted again."""
        claimed = 0 if sequence in self._claims else sum(self._claims.values())
        return self.owed_pages + len(self.running) * len(self.cache.lanes) + claimed

    def _is_still_refused(self, wait: PageWait) -> bool:
        if self._spare_pages is None:
            self._spare_pages = self.cache.available - self._reserved_from(None)
        return self._step < wait.asks_again_at and wait.pages > self._spare_pages

    def _note_refusal(self, tenant: Tenant, wait: PageWait) -> None:
        least = tenant.least_refusal
        is_less = not least or least.asks_again_at <= self._step or wait.pages < least.pages
        if is_less and tenant.waiting.sequences[0].page_wait:
            tenant.least_refusal = wait

    def _claim_pages(self, sequence: Sequence) -> None:
        """For a sequence that the last step refused. It may since have been aborted, or lost its first place."""
        self._claims.pop(sequence, None)
        if not (wait := sequence.page_wait) or (tenant := self.tenants.of(sequence)).next_waiting is not sequence:
            return
        while (lacking := self._reserved_from(sequence) + wait.pages - self.cache.available) > 0:
            if not (victims := self.tenants.victims_for_pages(tenant, sequence, lacking)):
                break
            self._preempt(victims)
            tenant.waiting.put_first(sequence)  # ahead of its victims
            # A prefix that it shared with them is no longer held for it.
            self._claims[sequence] = wait.pages = self.cache.pages_to_admit(sequence)
        if sequence in self._claims:
            wait.asks_again_at, wait.overtaken, tenant.least_refusal = self._step, 0, None

    def _leave_queue(self, tenant: Tenant, sequence: Sequence) -> None:
        tenant.waiting.sequences.remove(sequence)
        tenant.least_refusal = sequence.page_wait = None
        self._claims.pop(sequence, None)
        self.tenants.note_change()

    def _awaits_prefix(self, sequence: Sequence) -> bool:
        """Requests with one prefix compute it once. But none waits for a sequence that is served after it."""
        leaders = (leader for leader in self.behind if leader.slot >= 0 and leader.priority <= sequence.priority)
        return any(self.cache.is_computed_next(sequence, leader) for leader in leaders)

    def _preempt(self, victims: list[Sequence]) -> None:
        self.preemptions += len(victims)
        for victim in victims:
            self.requeue(victim)
