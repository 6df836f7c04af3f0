"""What is done to logits on the device besides sampling: edits, masks and logprobs."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..configs.sampling import WHOLE_VOCABULARY
from .staging import Tensors

WIDE_AT_ONCE = 16  # rows; their copies then fit in a CPU's cache, and in what a GPU keeps free


class DeviceLogprobs(NamedTuple):
    chosen: Tensor
    top_ids: Tensor
    top: Tensor


def constrain(logits: Tensor, extras: Tensors) -> None:
    for samples, bits, divisor in _in_parts(extras, "penalized_samples", "prompt_bits", "prompt_divisor"):
        absent = _clear_bits(bits)[:, : logits.shape[1]].bool()
        logits[samples] = _penalize(logits[samples], torch.where(absent, 1, divisor[:, None]))
    if (places := extras.get("edit_places")) is not None:
        flat = logits.view(-1)
        flat[places] = _penalize(flat[places], extras["edit_divisor"]) + extras["edit_shift"]
    for samples, rows in _in_parts(extras, "biased_samples", "bias_of_sample"):
        logits.index_add_(0, samples, extras["bias_rows"].index_select(0, rows))
    if (samples := extras.get("masked_samples")) is not None:
        logits.index_add_(0, samples, _mask_shifts(extras["masks"])[:, : logits.shape[1]])


def _in_parts(extras: Tensors, *names: str) -> Iterable[tuple[Tensor, ...]]:
    return zip(*(extras[name].split(WIDE_AT_ONCE) for name in names), strict=True) if names[0] in extras else ()


def _penalize(logits: Tensor, divisor: Tensor) -> Tensor:
    # An extreme penalty must not turn a sound logit into an infinity, which would fail the request.
    penalized = torch.where(logits > 0, logits / divisor, logits * divisor).clamp(-1e30, 1e30)
    return torch.where(logits.isfinite(), penalized, logits)


def _mask_shifts(masks: Tensor) -> Tensor:
    """0 for each set bit and -inf for each clear one."""
    return _clear_bits(masks).int().bitwise_left_shift_(23).view(torch.float32)  # -inf has the bits of -1 << 23


def _clear_bits(masks: Tensor) -> Tensor:
    """0 for each set bit and -1 for each clear one. A CPU is slow to shift bits out or to branch on them."""
    return _spread_bits(masks.device).take(masks.view(torch.uint8).long()).view(torch.int8)


@cache
def _spread_bits(device: torch.device) -> Tensor:
    """For each byte, an int64 that has a byte for each of its bits: 0 if the bit is set, or else -1."""
    byte = torch.arange(256, device=device)
    return ((byte[:, None] >> byte[:8] & 1) - 1).to(torch.int8).view(torch.int64)


def summarize(logprobs: Tensor, tokens: Tensor, alternatives: int) -> DeviceLogprobs:
    chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
    if alternatives == WHOLE_VOCABULARY:
        return DeviceLogprobs(chosen, tokens.new_empty(len(tokens), 0), logprobs)
    top, top_ids = logprobs.topk(min(alternatives, logprobs.shape[1]))
    return DeviceLogprobs(chosen, top_ids, top)
