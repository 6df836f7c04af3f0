"""How a mixture-of-experts layer picks its experts."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Routing:
    """Experts are scored in fp32. A bias, if the layer has one, counts for selection and not for weights."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1  # of consecutive experts
    top_groups: int = 1  # only the best groups' experts can be picked
    group_best: Literal[1, 2] = 1  # a group scores the sum of this many of its best experts
    renormalize: bool = False  # the picked weights sum to 1, before `scale`
    scale: float = 1.0
    shared: int = 0  # further experts, numbered after the others, that every token picks with a weight of 1

    @property
    def picks(self) -> int:
        return self.top_k + self.shared
