"""How tenants share the prompt tokens, the slots and the pages. What one does not use goes to the others.

`priority` counts only among a tenant's own sequences, so no tenant gains by it.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator

from .cache import PageCache
from .prefix import ABSENT
from .queue import WaitingQueue
from .sequence import PageWait, Sequence

ACTIVE_SECONDS = 30  # of steps, for which a tenant with no sequence still counts as active


def _importance(sequence: Sequence) -> tuple[int, int]:
    """The largest is preempted first."""
    return sequence.priority, sequence.arrival


class Tenant:
    def __init__(self, cached_tokens: Callable[[Sequence], int]) -> None:
        self.waiting = WaitingQueue(cached_tokens)
        self.running: list[Sequence] = []
        self.served = 0  # prompt tokens, or more if it has left its share unused
        self.oldest_is_due = False  # shorter prompts had most of its last turn, so its oldest one starts the next
        self.active_at = 0.0
        self.least_refusal: PageWait | None = None  # of its waiting sequences', if the first of them has one

    @property
    def next_waiting(self) -> Sequence | None:
        return self.waiting.sequences[0] if self.waiting.sequences else None


class Tenants:
    """It only advises: the scheduler admits and preempts, and keeps each tenant's lists."""

    def __init__(self, cache: PageCache, most_credit: int) -> None:
        """A tenant that has left its share unused may catch up by at most `most_credit` prompt tokens."""
        self._cache, self._most_credit = cache, most_credit
        self._by_name: dict[str, Tenant] = {}
        self._clock, self._most_served = 0.0, 0
        # Worked out when first needed after a change, as every tenant asks for them in every step.
        self._waiting_loads: list[int] | None = None  # how many sequences each tenant that has any waiting runs
        self._held: dict[Tenant, float] | None = None
        self._busiest: Tenant | None = None

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._by_name.values())

    def of(self, sequence: Sequence) -> Tenant:
        if (tenant := self._by_name.get(sequence.owner[0])) is None:
            tenant = self._by_name[sequence.owner[0]] = Tenant(lambda waiting: self._cache.lookup(waiting).tokens)
        tenant.active_at = self._clock
        return tenant

    def pass_time(self, seconds: float) -> None:
        """Forgets the tenants that have long been idle."""
        self._clock += seconds
        self._held = None  # sequences grow
        for name, tenant in list(self._by_name.items()):
            if not (tenant.running or tenant.next_waiting) and tenant.active_at < self._clock - ACTIVE_SECONDS:
                del self._by_name[name]

    def in_turn(self) -> list[Tenant]:
        """The order in which they take a step's prompt tokens: the least served first."""
        for tenant in self:
            tenant.served = max(tenant.served, self._most_served - self._most_credit)
        return sorted(self, key=lambda tenant: (tenant.served, len(tenant.running)))

    def charge(self, tenant: Tenant, prompt_tokens: int) -> None:
        tenant.served += prompt_tokens
        self._most_served = max(self._most_served, tenant.served)

    @property
    def has_light_one(self) -> bool:
        """Whether, beside others, a tenant has no backlog, so that a step's length decides its time to first token."""
        return len(self._by_name) > 1 and any(len(tenant.waiting.sequences) <= 1 for tenant in self)

    def note_change(self) -> None:
        """To be called when a tenant's lists have changed."""
        self._waiting_loads = self._held = self._busiest = None

    def slots_kept_from(self, tenant: Tenant) -> int:
        """One for each waiting tenant that runs fewer sequences."""
        if self._waiting_loads is None:
            self._waiting_loads = sorted(len(other.running) for other in self if other.waiting.sequences)
        return bisect_left(self._waiting_loads, len(tenant.running))

    def victim_for_growth(self) -> Sequence:
        """For when running sequences outgrow the pool. Each tenant keeps one sequence for as long as it can."""
        if several := [tenant for tenant in self if len(tenant.running) > 1]:
            largest = several[0] if len(several) == 1 else max(several, key=self._held_pages().__getitem__)
            return max(largest.running, key=_importance)
        return max((each for tenant in self for each in tenant.running), key=lambda sequence: sequence.arrival)

    def victim_for_slot(self, tenant: Tenant, sequence: Sequence) -> Sequence | None:
        """Of a tenant that would still run as many as this one, or else one of its own of a lower priority."""
        self._busiest = self._busiest or max(self, key=lambda other: len(other.running))
        if len(self._busiest.running) > len(tenant.running) + 1:
            candidates = self._busiest.running
        else:
            candidates = [each for each in tenant.running if each.priority > sequence.priority]
        # Any slot will do, so the one with the least to lose.
        return max(candidates, key=lambda each: (each.priority, -each.computed), default=None)

    def victims_for_pages(self, tenant: Tenant, sequence: Sequence, lacking: int) -> list[Sequence]:
        """Enough to free the pages that a refused sequence lacks, or else none."""
        cache, victims, released, freed = self._cache, dict[Sequence, None](), Counter[int](), 0
        for victim in self._owing_pages(tenant, sequence):
            if victim in victims:
                continue
            victims[victim] = None
            pages = [page for lane in victim.pages for page in lane if page != ABSENT]
            released.update(pages)
            # A shared page comes free with its last holder. What was reserved for the victim is freed too.
            freed += sum(released[page] == cache.pool.holders[page] for page in pages)
            freed += cache.owed(victim) + len(cache.lanes)
            if freed >= lacking:
                return list(victims)
        return []

    def _owing_pages(self, tenant: Tenant, sequence: Sequence) -> Iterator[Sequence]:
        """The running sequences that a refused one has a claim on, in the order in which they give way."""
        wait = sequence.page_wait
        assert wait is not None
        if len(self._by_name) > 1:
            # Those of the largest tenants, as long as these would still hold as many pages as this one.
            wanted = self._held_pages()[tenant] + wait.pages
            held = {other: pages for other, pages in self._held_pages().items() if pages > wanted}
            running = {other: sorted(other.running, key=_importance) for other in held}
            while held:
                largest = max(held, key=held.__getitem__)
                held[largest] -= self._cache.page_share(victim := running[largest].pop())
                if held[largest] >= wanted:
                    yield victim
                else:
                    del held[largest]
        yield from sorted((each for each in tenant.running if each.priority > sequence.priority), key=_importance)[::-1]
        if wait.is_overdue:
            # Those that have overtaken it, or it would starve. Other tenants' only if its own has nothing else to run.
            overtakers = [
                each for each in tenant.running if each.admitted_at > wait.since and each.priority >= sequence.priority
            ]
            others = (each for other in self if other is not tenant for each in other.running)
            if len(overtakers) == len(tenant.running):
                overtakers += [each for each in others if each.admitted_at > wait.since]
            yield from sorted(overtakers, key=lambda each: -each.admitted_at)

    def _held_pages(self) -> dict[Tenant, float]:
        if self._held is None:
            self._held = {tenant: sum(map(self._cache.page_share, tenant.running)) for tenant in self}
        return self._held
