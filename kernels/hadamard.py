"""The rotation that spreads a vector's outliers over its channels before it is quantized."""

import torch
from torch import Tensor


def hadamard(dim: int) -> Tensor:
    """Orthonormal and symmetric, so its own inverse: blocks of the largest power of two that divides `dim`."""
    block = torch.ones(1, 1, dtype=torch.float64)
    while dim % (2 * len(block)) == 0:
        block = torch.cat([torch.cat([block, block], 1), torch.cat([block, -block], 1)])
    return torch.block_diag(*[block / len(block) ** 0.5] * (dim // len(block))).float()
