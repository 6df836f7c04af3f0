"""Rotary position settings, in either of the spellings that configs use."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from .model_config import ModelConfig, refuse, validate

# Notes, and settings for images that leave text as it is.
HARMLESS_KEYS = {"finetuned", "max_position_embeddings", "mrope_section", "mrope_interleaved"}


class RopeSpec(BaseModel):
    """Tools leave no notes of their own among these keys, so an unknown one is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: float = Field(gt=1)
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: float = Field(default=1.0, ge=1, le=1)
    llama_4_scaling_beta: float = Field(default=0, ge=0, le=0)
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
    extrapolation_factor: float = Field(default=1.0, ge=1, le=1)
    mscale: NonNegativeFloat = 0
    mscale_all_dim: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _has_one_meaning(self) -> Self:
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        if self.factor != 1 and "rope_type" not in self.model_fields_set:
            raise ValueError("a factor needs a rope_type")
        if self.rope_type == "llama3" and self.low_freq_factor > self.high_freq_factor:
            raise ValueError("low_freq_factor is above high_freq_factor")
        if self.rope_type == "yarn":
            paired = self.mscale and self.mscale_all_dim
            if self.attn_factor != 1 and (self.attention_factor or paired):
                raise ValueError("attn_factor cannot be combined with attention_factor or mscale")
            # transformers drops one that is alone, and DeepSeek's own code does not.
            if not (paired or self.attention_factor) and (self.mscale not in (0, 1) or self.mscale_all_dim):
                raise ValueError("mscale and mscale_all_dim need each other")
        return self

    @property
    def amplitude(self) -> float:
        """Multiplies the cosines and sines."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._gain(self.mscale) / self._gain(self.mscale_all_dim)
        return self._gain(1) * self.attn_factor

    @property
    def latent_softmax_gain(self) -> float:
        """Multiplies MLA's softmax scale, under every kind of scaling."""
        return 1.0 if self.rope_type == "default" else self._gain(self.mscale_all_dim) ** 2

    @property
    def scaled_length(self) -> int:
        """The context that the scaling reaches. A config's own maximum may be the unscaled one."""
        stretch = self.factor if self.rope_type in ("linear", "yarn") else 1
        return int(self.original_max_position_embeddings * stretch)

    def _gain(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))


def read_rope(config: ModelConfig) -> RopeSpec:
    new, old = _respelt(config.rope_parameters), _respelt(config.rope_scaling)
    spec = _read(config, old, "rope_scaling") if old else _read(config, new, "rope_parameters")
    # transformers drops all of rope_parameters if there is a rope_scaling, even the rope_theta.
    if old and new and spec != _read(config, new | old, "rope_parameters"):
        refuse("rope_scaling would replace rope_parameters, which has settings that it lacks. Keep one, with them all")
    return spec


def _respelt(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """With `type` as `rope_type`."""
    keys = dict(given or {})
    if "type" in keys:
        kind = keys.pop("type")
        keys["rope_type"] = keys.get("rope_type") or kind
    return keys


def _read(config: ModelConfig, given: Mapping[str, Any], within: str) -> RopeSpec:
    if any(isinstance(value, dict) for value in given.values()):
        refuse(f"{within} that differ by layer type are not supported")
    keys = {"rope_theta": config.rope_theta, "partial_rotary_factor": config.partial_rotary_factor, **given}
    keys |= {"adjacent": config.rope_interleave, "truncate": given.get("truncate", True) or False}
    # Unlike the other keys outside the RoPE settings, this one prevails.
    outer = config.original_max_position_embeddings if given.get("rope_type") in ("llama3", "yarn") else None
    if outer or given.get("original_max_position_embeddings") is None:
        keys["original_max_position_embeddings"] = outer or config.max_position_embeddings
    keys = {key: value for key, value in keys.items() if value is not None and key not in HARMLESS_KEYS}
    return validate(RopeSpec, keys, within if given else "")
