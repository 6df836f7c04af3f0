"""Rotary position settings, in either of the spellings that configs use."""

import math
from typing import Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator


class RopeSpec(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(gt=1)
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: float = Field(default=1.0, ge=1, le=1)
    adjacent: bool = False
    # llama3
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # YaRN
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    attn_factor: PositiveFloat = 1  # DeepSeek-R1-0528-Qwen3-8B's cancels the gain; transformers ignores the key
    mscale: float = 0
    mscale_all_dim: float = 0

    @model_validator(mode="after")
    def _scaling_has_a_factor(self) -> Self:
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        return self

    def yarn_gain(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1)) if self.rope_type == "yarn" else 1.0

    @property
    def amplitude(self) -> float:
        """Multiplies the cosines and sines."""
        if self.rope_type == "yarn" and self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain(1) * self.attn_factor if self.rope_type == "yarn" else 1.0

    @property
    def scaled_length(self) -> int:
        """The context that the scaling reaches. A config's own maximum may be the unscaled one."""
        stretch = self.factor if self.rope_type in ("linear", "yarn") else 1
        return int(self.original_max_position_embeddings * stretch)
