"""The engine's view of a grammar, and of each sequence's place in it."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from ...configs.errors import OctavoError, RequestError
from .limits import Budget
from .messages import Answer, Call, Mask
from .processes import Process


def refusal(reason: str) -> RequestError:
    return RequestError(f"The output constraint cannot be used: {reason}", "response_format")


class Grammar:
    """One tenant's. Tenants share no process, so that what one generates cannot end another's grammar."""

    def __init__(self, tenant: str, text: str, priority: int) -> None:
        self.tenant, self.text, self.priority = tenant, text, priority
        self.matchers: dict[int, Matcher] = {}  # by request
        self.process: Process | None = None
        self.budget: Budget | None = None  # of its latest compilation
        self.first: Mask | None = None  # once it is compiled
        self.error: OctavoError | None = None
        self.calls: list[Call] = []  # still to be sent
        self.unanswered = 0  # calls, also those of requests that have ended
        self.memory = 0
        self.slow = False


class Matcher:
    """One sequence's place in its grammar. Its own stop ids end it, once the grammar is satisfied.

    Masks are asked for by `advance` and `try_drafts`, and can be read once the matcher is `ready`.
    """

    __slots__ = ("_answer", "_stop_ids", "_unanswered", "_vocab_size", "dead_end", "grammar", "request")

    def __init__(self, grammar: Grammar, request: int, stop_ids: Sequence[int], vocab_size: int) -> None:
        self.grammar, self.request = grammar, request
        self._stop_ids, self._vocab_size = tuple(stop_ids), vocab_size
        self._answer: Answer = []  # empty until it has asked, since every sequence starts with the same mask
        self._unanswered = 0
        self.dead_end: RequestError | None = None  # what the sequence fails with if all its allowed drafts stand

    @property
    def ready(self) -> bool:
        return self.grammar.error is not None or (self.grammar.first is not None and not self._unanswered)

    def advance(self, tokens: Sequence[int]) -> None:
        self._ask(tokens, ())

    def try_drafts(self, drafts: Sequence[int]) -> None:
        self._ask((), list(itertools.takewhile(lambda token: token not in self._stop_ids, drafts)))

    def receive(self, answer: Answer) -> None:
        self._answer, self._unanswered = answer, self._unanswered - 1

    def allowed(self, drafts: int = 0) -> np.ndarray:
        """Bitmasks [1 + drafts, ceil(vocabulary / 32)]: for the next token, then after each draft that was tried.

        Raises if there can be no next token. A draft that nothing can follow gets an empty mask, so it fails the
        sequence only if it is the token that is sampled.
        """
        if self.grammar.error:
            raise self.grammar.error.with_traceback(None)
        assert self.ready and self.grammar.first
        stops, tokens = _stop_bits(self._stop_ids, self._vocab_size)
        masks, self.dead_end = np.zeros((1 + drafts, len(stops)), np.int32), None
        for index, (row, mask) in enumerate(zip(masks, self._answer or [self.grammar.first], strict=False)):
            if not isinstance(mask, str):
                np.bitwise_and(np.frombuffer(mask.bits, np.int32, len(row)), tokens, out=row)
                if mask.complete:
                    row |= stops
                if row.any():
                    continue
            error = refusal(mask if isinstance(mask, str) else "it allows no token here but a stop token.")
            if not index:
                raise error
            self.dead_end = error
            break
        return masks

    def _ask(self, tokens: Sequence[int], drafts: Sequence[int]) -> None:
        self._unanswered += 1
        self.grammar.unanswered += 1
        self.grammar.calls.append((self.request, tokens, drafts))


@functools.lru_cache(256)
def _stop_bits(stop_ids: tuple[int, ...], vocab_size: int) -> np.ndarray:
    """Two bitmasks: of these tokens, and of the rest of the vocabulary."""
    bits = np.zeros((2, -(-vocab_size // 32) * 32), np.bool_)
    bits[0, list(stop_ids)] = True
    bits[1, :vocab_size] = ~bits[0, :vocab_size]
    return np.packbits(bits, axis=1, bitorder="little").view(np.int32)
