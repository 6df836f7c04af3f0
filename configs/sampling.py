"""How one sequence is sampled and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

WHOLE_VOCABULARY = -1

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """Checked and complete: the text layer has applied every default."""

    max_tokens: int  # may be 0, to score a prompt
    temperature: float = 0.0
    top_k: int = 0  # 0 and -1 keep every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # signed 64-bit
    choice: int = 0  # which of a request's `n`; each has its own noise
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # `stop_ids` cannot be sampled before this many tokens
    stop_ids: Sequence[int] = ()  # end-of-turn ids included; the one that ends a sequence is still reported
    logprobs: int | None = None  # how many alternatives to report for each new token
    prompt_logprobs: int | None = None  # the same for the prompt, or WHOLE_VOCABULARY
    grammar: str | None = None  # in llguidance's form

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)
