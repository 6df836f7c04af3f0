"""Divides a bounded amount, of sequences, bytes or threads, among the API keys."""

import contextlib
from collections.abc import Iterator

from ..configs.errors import ServerError


class Shares:
    """A tenant may take what is free. When too little is, it may still reach an equal share among the tenants that
    hold any, and one that holds nothing is never refused. Nothing is taken back: a tenant that is over its share is
    refused until the total fits again. So k tenants hold at most `capacity` x (1 + 1/2 + ... + 1/k), or one taking
    each beyond that."""

    def __init__(self, capacity: int, refusal: str = "The queue is full.") -> None:
        self.capacity, self.total = capacity, 0
        self._refusal = refusal
        self._held: dict[str, int] = {}

    def fits(self, tenant: str, amount: int) -> bool:
        held = self._held.get(tenant)
        return not held or self.total + amount <= self.capacity or (held + amount) * len(self._held) <= self.capacity

    def holds_any(self, tenant: str) -> bool:
        return tenant in self._held

    def refusal(self) -> ServerError:
        return ServerError(f"{self._refusal} Try again shortly.", 429, "queue_full")

    def check(self, tenant: str, amount: int) -> None:
        if not self.fits(tenant, amount):
            raise self.refusal()

    def add(self, tenant: str, amount: int) -> None:
        """Whether or not it fits. A negative amount gives back."""
        self.total += amount
        if held := self._held.pop(tenant, 0) + amount:
            self._held[tenant] = held

    @contextlib.contextmanager
    def holding(self, tenant: str, amount: int) -> Iterator[None]:
        self.add(tenant, amount)
        try:
            yield
        finally:
            self.add(tenant, -amount)
