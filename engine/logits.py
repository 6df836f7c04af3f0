"""What is done to logits on the device besides sampling: edits, masks and logprobs."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..configs.sampling import WHOLE_VOCABULARY
from .staging import Tensors


class DeviceLogprobs(NamedTuple):
    chosen: Tensor
    top_ids: Tensor
    top: Tensor


def constrain(logits: Tensor, extras: Tensors) -> None:
    if (places := extras.get("edit_places")) is not None:
        flat, divisor = logits.view(-1), extras["edit_divisor"]
        old = flat[places]
        # An extreme penalty must not turn a sound logit into an infinity, which would fail the request.
        penalized = torch.where(old > 0, old / divisor, old * divisor).clamp(-1e30, 1e30)
        flat[places] = torch.where(old.isfinite(), penalized, old) + extras["edit_shift"]
    if (samples := extras.get("masked_samples")) is not None:
        logits.index_add_(0, samples, _mask_shifts(extras["masks"])[:, : logits.shape[1]])


def _mask_shifts(masks: Tensor) -> Tensor:
    """0 for each set bit and -inf for each clear one. A CPU is slow to shift bits out or to branch on them."""
    flags = _spread_bits(masks.device).take(masks.view(torch.uint8).long()).view(torch.int8)
    return flags.int().bitwise_left_shift_(23).view(torch.float32)  # the bits of -inf are those of -1 << 23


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
