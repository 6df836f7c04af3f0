"""What a grammar may cost. Times are the processor's, so a busy machine refuses no more than an idle one."""

from typing import NamedTuple

MIB = 1 << 20


class Budget(NamedTuple):
    seconds: float
    memory: int


QUICK_COMPILE = Budget(0.25, 64 * MIB)  # a grammar that needs more waits for a turn at FULL_COMPILE
FULL_COMPILE = Budget(10, 256 * MIB)
MASK = Budget(2, 512 * MIB)  # the memory is for the grammar and the states of all its sequences
STACK_BYTES = 8 * MIB
TOTAL_BYTES = 1024 * MIB  # of all grammars


def usual_mask_seconds(vocab_size: int) -> float:
    """More than it takes to try every token. A grammar whose masks keep taking longer is slow."""
    return max(0.002, vocab_size * 1e-7)
