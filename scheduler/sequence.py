"""One request's tokens, and how far the device has come with them."""

from array import array
from collections.abc import Iterable

from ..configs.retention import UNBOUNDED
from ..configs.sampling import Sampling
from .prefix import Node


class Sequence:
    def __init__(
        self, id: int, prompt: Iterable[int], sampling: Sampling, owner: tuple[str, str] = ("", ""), priority: int = 0
    ) -> None:
        self.id, self.sampling, self.priority = id, sampling, priority
        self.owner = owner  # (tenant, salt)
        self.tokens = array("i", prompt)  # the prompt, then the output that the host has seen
        self.prompt_length = len(self.tokens)
        self.limit = self.prompt_length + sampling.max_tokens
        self.stop_ids = frozenset(sampling.stop_ids)
        self.arrival = self.place = 0  # `place` is `arrival`, less a head start for a cached prefix
        self.cached: int | None = None  # prompt tokens found at the first admission
        self.restored = 0  # of those, in the host tier
        self.started = False
        # Prompt positions whose prediction has been reported.
        self.scored = UNBOUNDED if sampling.prompt_logprobs is None else 0
        # The last `echo_length` tokens also end just before `echo_source`; drafts continue from there.
        self.echo_source = self.echo_length = 0
        self.leave_device()

    def leave_device(self) -> None:
        self.slot = -1
        self.admitted_at = UNBOUNDED << 30  # rows of earlier steps are stale
        self.known = len(self.tokens)  # and one more while a sampled token is on its way to the host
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
        return min(len(self.tokens) - 1, self.scored if self.scored < self.prompt_length - 1 else UNBOUNDED)
