"""How tenants share the prompt tokens, the slots and the pages. What one does not use goes to the others.

`priority` counts only among a tenant's own sequences, so no tenant gains by it.
"""

from collections.abc import Callable, Iterator

from .cache import PageCache
from .queue import WaitingQueue
from .sequence import Sequence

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

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def of(self, sequence: Sequence) -> Tenant:
        if (tenant := self._by_name.get(sequence.owner[0])) is None:
            tenant = self._by_name[sequence.owner[0]] = Tenant(lambda waiting: self._cache.lookup(waiting).tokens)
        tenant.active_at = self._clock
        return tenant

    def pass_time(self, seconds: float) -> None:
        """Forgets the tenants that have long been idle."""
        self._clock += seconds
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

    def slots_kept_from(self, tenant: Tenant) -> int:
        """One for each waiting tenant that runs fewer sequences."""
        return sum(other.next_waiting is not None and len(other.running) < len(tenant.running) for other in self)

    def must_leave_pages(self, tenant: Tenant) -> bool:
        """Whether a tenant that holds fewer pages has a sequence that may wait for them no longer."""
        overdue = [
            other for other in self if other is not tenant and (first := other.next_waiting) and first.is_overdue
        ]
        return bool(overdue) and min(map(self._pages, overdue)) < self._pages(tenant)

    def victim_for_growth(self) -> Sequence:
        """For when running sequences outgrow the pool. Each tenant keeps one sequence for as long as it can."""
        if several := [tenant for tenant in self if len(tenant.running) > 1]:
            largest = several[0] if len(several) == 1 else max(several, key=self._pages)
            return max(largest.running, key=_importance)
        return max((each for tenant in self for each in tenant.running), key=lambda sequence: sequence.arrival)

    def victim_for_slot(self, sequence: Sequence) -> Sequence | None:
        """Of a tenant that would still run as many as the sequence's, or else one of its own of a lower priority."""
        tenant, largest = self.of(sequence), max(self, key=lambda other: len(other.running))
        if len(largest.running) > len(tenant.running) + 1:
            return max(largest.running, key=_importance)
        return max(
            (each for each in tenant.running if each.priority > sequence.priority), key=_importance, default=None
        )

    def victims_for_pages(self, sequence: Sequence, lacking: int) -> list[Sequence]:
        """Chosen as for a slot, until they hold the pages that are lacking. None at all, if they cannot."""
        tenant, victims, freed = self.of(sequence), [], 0.0
        lower = sorted((each for each in tenant.running if each.priority > sequence.priority), key=_importance)
        others = {
            other: sorted(other.running, key=_importance) for other in self if other is not tenant and other.running
        }
        if not (lower or others):
            return []
        held = {other: self._pages(other) for other in others}
        wanted = self._pages(tenant) + self._cache.peak_pages(sequence)
        while freed < lacking:
            richer = [
                other
                for other, running in others.items()
                if running and held[other] - self._cache.page_share(running[-1]) >= wanted
            ]
            if richer:
                other = max(richer, key=held.__getitem__)
                victims.append(others[other].pop())
                held[other] -= self._cache.page_share(victims[-1])
            elif lower:
                victims.append(lower.pop())
            else:
                return []
            freed += self._cache.page_share(victims[-1])
        return victims

    def _pages(self, tenant: Tenant) -> float:
        return sum(map(self._cache.page_share, tenant.running))
