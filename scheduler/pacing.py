"""How many prompt tokens a step takes. Whoever waits for a token waits for the whole step."""

from dataclasses import dataclass

# Between a stream's tokens, while prompts are computed beside it. Shorter gaps spread a burst's answers out, and its
# last steps then have too few rows to be worth reading the weights for.
GAP_SECONDS = 0.6
SHARED_STEP_SECONDS = 0.05  # beside a light tenant, whose next request must first wait for the step under way
LEAST_CHUNK = 64  # in smaller steps, most of the time goes to reading the weights
SMALL_STEP = 1 / 8  # of the token budget


@dataclass(slots=True)
class PromptBudget:
    """One step's. Prompts that end in it may fill `most`. Once one has ended, one that cannot fills only `brief`."""

    most: int
    brief: int
    spent: int = 0
    has_ended_a_prompt: bool = False

    def offer(self, wanted: int) -> int:
        """For a prompt that has this many tokens to go."""
        if self.spent + wanted <= self.most:
            return wanted
        return max(0, (self.brief if self.has_ended_a_prompt else self.most) - self.spent)


class Pacer:
    """Learns what a token costs from the last steps, so it follows the model, the machine and a context as it grows."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self.token_seconds = GAP_SECONDS / (SMALL_STEP * max_tokens)  # until a step is timed

    def time_step(self, tokens: int, seconds: float) -> None:
        """Of a step with a prompt in it."""
        self.token_seconds += (seconds / tokens - self.token_seconds) * min(1, tokens / LEAST_CHUNK)

    def budget(self, decode_tokens: int, is_shared: bool) -> PromptBudget:
        """`is_shared` says whether, beside others, a tenant with no backlog has been active lately."""
        most = self._max_tokens - decode_tokens
        if is_shared:
            most = min(most, max(LEAST_CHUNK, SMALL_STEP * self._max_tokens, SHARED_STEP_SECONDS / self.token_seconds))
        brief = min(most, max(LEAST_CHUNK, GAP_SECONDS / self.token_seconds - decode_tokens))
        return PromptBudget(int(brief if decode_tokens else most), int(brief))
