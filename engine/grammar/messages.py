"""What passes between the engine and a grammar's process."""

from collections.abc import Sequence
from typing import NamedTuple

from .limits import Budget


class Compile(NamedTuple):
    grammar: str
    budget: Budget


class Mask(NamedTuple):
    bits: bytes  # one for each token that may come next
    complete: bool  # the output may end here


# (request, tokens to append, drafts to try after them). With None for the tokens, the request has ended.
Call = tuple[int, Sequence[int] | None, Sequence[int]]
# For the next token, then after each draft that is allowed. A string is the last, and says why llguidance gave up.
Answer = list[Mask | str]


class Report(NamedTuple):
    answers: Sequence[tuple[int | None, Answer]]  # by request; None for the start of the grammar
    memory: int
    slow: bool
