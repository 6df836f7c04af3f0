"""Which sequences run and which wait: admission to a slot, and preemption."""

from collections.abc import Iterable
from itertools import count, islice

from .cache import PageCache, Room
from .sequence import Sequence
from .tenants import Tenant, Tenants

EDITS_A_STEP = 1 << 13  # a cached prompt takes none of the token budget, but its pages take the host's time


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
        self._refused: dict[Sequence, int] = {}  # waiting, and the available pages that it found too few
        self._lacking: dict[Sequence, int] = {}  # refused in the last step, and by how many pages

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.tenants.of(sequence).waiting.add(sequence)

    def remove(self, sequence: Sequence, failed: bool = False) -> None:
        """From its slot or from the queue. What it computed stays cached, unless it `failed`."""
        tenant = self.tenants.of(sequence)
        self.forget_refusals()
        if sequence.slot < 0:
            tenant.waiting.sequences.remove(sequence)
            return
        self.cache.release(sequence, failed)
        self.running.remove(sequence)
        tenant.running.remove(sequence)
        self._stuck.pop(sequence, None)
        self._free_slots.append(sequence.slot)
        sequence.leave_device()

    def requeue(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.make_overdue()
        self.tenants.of(sequence).waiting.add(sequence)

    def forget_refusals(self) -> None:
        """Pages may have come free, or into the cache."""
        self._refused.clear()

    def note_stuck(self, sequence: Sequence, end: int) -> None:
        """The pool had no pages for its row up to `end`. Before the next step it will."""
        self._stuck[sequence] = len(self.cache.new_pages(sequence, end))

    def make_room(self) -> None:
        """Before a step: preempts for running sequences that are stuck, then for waiting ones that have a claim."""
        while self._stuck and sum(self._stuck.values()) > self.cache.available:
            self._preempt([self.tenants.victim_for_growth()])
        self._stuck.clear()
        lacking, self._lacking = self._lacking, {}
        for tenant in self.tenants:
            if (sequence := tenant.next_waiting) is None:
                continue
            victims = self.tenants.victims_for_pages(sequence, lacking[sequence]) if sequence in lacking else []
            if not (victims or self._free_slots) and (victim := self.tenants.victim_for_slot(sequence)):
                victims = [] if self._awaits_prefix(sequence) else [victim]
            if victims:
                self._preempt(victims)
                sequence.make_overdue()  # or its victims would come straight back

    def free_slots_for(self, tenant: Tenant) -> int:
        """How many of the tenant's waiting sequences could be admitted to this step, pages allowing."""
        if not (tenant.next_waiting and self._free_slots) or len(self.cache.edits) >= EDITS_A_STEP:
            return 0
        return max(0, len(self._free_slots) - self.tenants.slots_kept_from(tenant))

    def may_start(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence is free to ask for pages. It does not look into the cache."""
        tenant = self.tenants.of(sequence)
        first = tenant.waiting.sequences[0]
        if first is not sequence and first.overtaken is not None:  # the first waits for pages
            is_much_smaller = 2 * sequence.tokens_to_compute <= first.tokens_to_compute
            if first.is_overdue or sequence.priority > first.priority or not is_much_smaller:
                return False
        if self._refused.get(sequence, -1) >= self.cache.available:
            return False
        return not self._awaits_prefix(sequence)

    def admit(self, sequence: Sequence, following: Iterable[Sequence], step: int) -> Room:
        """Gives it a slot and its cached prefix if the result is NOW. `following` would be admitted after it."""
        cache, tenant = self.cache, self.tenants.of(sequence)
        if self.tenants.must_leave_pages(tenant):
            self._refused[sequence] = cache.available
            return Room.NONE
        # A page for each running sequence, or the newcomer would soon be preempted again.
        reserved = self.owed_pages + len(self.running) * len(cache.lanes)
        burst = [sequence, *islice(following, len(self._free_slots) - 1)]
        if (room := cache.admit(sequence, self._free_slots[-1], reserved, burst)) is Room.NONE:
            self._refused[sequence], sequence.overtaken = cache.available, sequence.overtaken or 0
            self._lacking[sequence] = reserved + cache.peak_pages(sequence) - cache.available
        if room is not Room.NOW:
            return room
        tenant.waiting.sequences.remove(sequence)
        self._free_slots.pop()
        for sequences in (self.running, self.behind, tenant.running):
            sequences.append(sequence)
        if sequence.is_overdue:  # others may have been refused for its sake
            self.forget_refusals()
        sequence.admitted_at, sequence.overtaken = step, None
        self.admissions.append((sequence.slot, sequence.id))
        for other in self.tenants:
            if (first := other.next_waiting) and first.overtaken is not None:
                first.overtaken += 1
        return room

    @property
    def owed_pages(self) -> int:
        """What the sequences that are behind will soon take."""
        return sum(map(self.cache.owed, self.behind))

    def _awaits_prefix(self, sequence: Sequence) -> bool:
        """Requests with one prefix compute it once. But none waits for a sequence that is served after it."""
        leaders = (leader for leader in self.behind if leader.slot >= 0 and leader.priority <= sequence.priority)
        return not sequence.is_overdue and any(self.cache.is_computed_next(sequence, leader) for leader in leaders)

    def _preempt(self, victims: list[Sequence]) -> None:
        self.preemptions += len(victims)
        for victim in victims:
            self.requeue(victim)
