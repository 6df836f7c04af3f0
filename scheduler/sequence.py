"""One request's tokens, and how far the device has come with them."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from ..configs.retention import UNBOUNDED
from ..configs.sampling import Sampling
from .prefix import Node

MOST_OVERTAKEN = 64


@dataclass(slots=True)
class PageWait:
    """Of a sequence that the pool has refused or preempted."""

    since: int  # a step
    overtaken: int = 0  # by new sequences of any tenant
    pages: int = 0  # that it needed when it last asked
    asks_again_at: int = 0  # a step, unless those pages are there sooner

    @property
    def is_overdue(self) -> bool:
        return self.overtaken >= MOST_OVERTAKEN


class Sequence:
    def __init__(
        self, id: int, prompt: Collection[int], sampling: Sampling, owner: tuple[str, str] = ("", ""), priority: int = 0
    ) -> None:
        self.id, self.sampling, self.priority = id, sampling, priority
        self.owner = owner  # (tenant, salt)
        self._prompt, self.prompt_length = prompt, len(prompt)
        self.limit = self.prompt_length + sampling.max_tokens
        self.arrival = self.place = 0  # `place` is `arrival`, less a head start for a cached prefix
        self.expected_hit: int | None = None  # tokens that were cached when the queue last looked
        self.page_wait: PageWait | None = None
        self.cached: int | None = None  # prompt tokens found at the first admission
        self.restored = 0  # of those, in the host tier
        self.started = False
        # Prompt positions whose prediction has been reported.
        self.scored = UNBOUNDED if sampling.prompt_logprobs is None else 0
        # The last `echo_length` tokens also end just before `echo_source`; drafts continue from there.
        self.echo_source = self.echo_length = 0
        self._start_over(self.prompt_length)

    @cached_property
    def tokens(self) -> array:
        """The prompt, then the output that the host has seen. Made late, as a request's choices share one prompt."""
        tokens, self._prompt = array("i", self._prompt), ()
        return tokens

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(self.sampling.stop_ids)

    @property
    def tokens_to_compute(self) -> int:
        """Before it can sample. While it waits, an estimate."""
        return self.known - (self.computed if self.slot >= 0 else self.expected_hit or 0)

    def leave_device(self) -> None:
        self._start_over(len(self.tokens))

    def _start_over(self, known: int) -> None:
        self.slot = -1
        self.admitted_at = UNBOUNDED << 30  # rows of earlier steps are stale
        self.known = known  # all of `tokens`, and one more while a sampled token is on its way to the host
        self.computed = 0  # once every launched step has run
        self.scoring_from = self.scored
        self.pages: list[list[int]] = []  # by lane, then by page number
        self.kept_from: list[int] = []  # by lane: the window has left the pages between the sink and this one
        self.capacity = 0  # tokens that the pages have room for
        self.path: list[Node] = []  # the owner's root, then a node for each whole page that is indexed
        self.inherited = 0  # leading pages that came from the index
        self.borrowed: list[int] = []  # by lane, a partly matching page that is still to be copied
        self.loading = False  # parked until its pages arrive from the host

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache. The last is always computed, for its logits."""
        return min(self.known - 1, self.scored if self.scored < self.prompt_length - 1 else UNBOUNDED)
