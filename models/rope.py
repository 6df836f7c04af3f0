"""The table of cosines and sines."""

import math

import torch
from torch import Tensor

from ..configs.rope import RopeSpec
from ..kernels.backend import Rope


def build_rope(spec: RopeSpec, dim: int, positions: int, device: torch.device) -> Rope:
    # In fp32, as the models were trained: more precision here would move late positions away from that.
    angles = torch.outer(torch.arange(positions, device=device).float(), _frequencies(spec, dim).to(device))
    return Rope(torch.cat([angles.cos(), angles.sin()], 1).mul_(spec.amplitude), spec.adjacent)


def _frequencies(spec: RopeSpec, dim: int) -> Tensor:
    plain = 1 / spec.rope_theta ** (torch.arange(0, dim, 2).float() / dim)
    trained = spec.original_max_position_embeddings
    # Each scaling slows a share of every frequency by `factor`; they differ in the shares.
    match spec.rope_type:
        case "default":
            return plain
        case "linear":
            return plain / spec.factor
        case "llama3":
            turns = trained * plain / (2 * math.pi)
            slowed = (spec.high_freq_factor - turns) / max(spec.high_freq_factor - spec.low_freq_factor, 1e-3)
        case "yarn":
            low, high = (
                dim / 2 * math.log(trained / (2 * math.pi * turns), spec.rope_theta)
                for turns in (spec.beta_fast, spec.beta_slow)
            )
            if spec.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, dim - 1)
            slowed = (torch.arange(dim // 2) - low) / (high - low or 1e-3)
    return torch.lerp(plain, plain / spec.factor, slowed.clamp(0, 1))
