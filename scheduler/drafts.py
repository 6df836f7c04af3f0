"""Speculation by prompt lookup: a sequence that is repeating its context will probably go on doing so."""

from array import array

from ..configs.budget import MAX_DRAFTS
from .sequence import Sequence

LONGEST_ECHO = 12  # longer echoes are all equally trusted
SEARCHED_GRAMS = (2, 3, 5)
SEARCHED_TOKENS = 1 << 15
MIN_CHANCE = 0.12
LEARNING_RATE = 0.03
FREE_TOKENS = 20  # until it is measured, reading the weights is taken to cost as much as this many tokens


class Drafter:
    """Learns how often an echo of each length goes on, and what a draft costs, and drafts where that pays.

    Every echo is checked against the token that came, drafted or not, so backing off loses no information.
    """

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self.chances = [length / (length + 3) for length in range(LONGEST_ECHO + 1)]
        self.costs = [_first_cost(rows) for rows in range(max_rows + 1)]  # of a draft, as a share of a plain step
        self.drafted = self.accepted = 0
        self._plain_rows, self._plain_seconds = 0, 0.0

    def observe(self, sequence: Sequence, new_tokens: int) -> None:
        tokens = sequence.tokens
        for token in tokens[-new_tokens:]:
            if not sequence.echo_length:
                break
            goes_on, length = tokens[sequence.echo_source] == token, min(sequence.echo_length, LONGEST_ECHO)
            self.chances[length] += LEARNING_RATE * (goes_on - self.chances[length])
            sequence.echo_source += 1
            sequence.echo_length = sequence.echo_length + 1 if goes_on else 0
        if sequence.echo_length < SEARCHED_GRAMS[-1]:
            sequence.echo_source, sequence.echo_length = _find_echo(tokens)

    def counts(self, rows: list[Sequence]) -> list[int]:
        """How many tokens to draft for each row: none at all, unless the step as a whole gains."""
        if len(rows) > self.max_rows:
            return []
        # A draft pays if it yields tokens faster than the plain step does.
        bar = max(MIN_CHANCE, 1.25 * self.costs[len(rows)] * len(rows))
        counts, gain = [], 0.0
        for sequence in rows:
            count, chance = 0, 1.0
            while sequence.echo_length and count < min(MAX_DRAFTS, sequence.limit - sequence.known - 1):
                chance *= self.chances[min(sequence.echo_length + count, LONGEST_ECHO)]
                if chance < bar:
                    break
                count, gain = count + 1, gain + chance
            counts.append(count)
        return counts if gain >= MIN_CHANCE * len(rows) else []

    def draft(self, sequence: Sequence, count: int) -> array:
        following = sequence.tokens[sequence.echo_source : sequence.echo_source + count]
        return (following * count)[:count]  # an echo that reaches the end is a loop

    def time_step(self, rows: int, drafts: int, seconds: float) -> None:
        """Of a step with no prompt in it."""
        if rows > self.max_rows:
            return
        if not drafts:
            self._plain_seconds += (0.2 if rows == self._plain_rows else 1) * (seconds - self._plain_seconds)
            self._plain_rows = rows
            # A cost that has stopped all drafts would otherwise never be measured again.
            cost, rate = min(self.costs[rows], _first_cost(rows)), LEARNING_RATE / 30
        elif rows == self._plain_rows:
            cost, rate = min(max((seconds / self._plain_seconds - 1) / drafts, 0), 1 / rows), 3 * LEARNING_RATE
        else:
            return
        self.costs[rows] += rate * (cost - self.costs[rows])


def _first_cost(rows: int) -> float:
    return 1 / (FREE_TOKENS + rows)


def _find_echo(tokens: array) -> tuple[int, int]:
    """Where the latest and longest earlier occurrence of the last tokens ends, and its length."""
    first, size = max(0, len(tokens) - SEARCHED_TOKENS), tokens.itemsize
    text = tokens[first:].tobytes()
    source, end = 0, len(text) - size
    for gram in SEARCHED_GRAMS:
        if (found := text.rfind(text[-gram * size :], 0, end)) < 0 or found % size:
            break
        end = found + gram * size
        source = first + end // size
    length = 0
    while length < min(source, LONGEST_ECHO) and tokens[source - 1 - length] == tokens[-1 - length]:
        length += 1
    return source, length
