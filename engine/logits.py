"""What is done to logits on the device besides sampling: edits, masks and logprobs."""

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
        byte = torch.arange(256, device=logits.device)
        by_byte = (byte[:, None] >> byte[:8] & 1).float().log()  # [256, 8]: 0 for a set bit, or else -inf
        shifts = torch.nn.functional.embedding(extras["masks"].view(torch.uint8).int(), by_byte)
        logits.index_add_(0, samples, shifts.flatten(1)[:, : logits.shape[1]])


def summarize(logprobs: Tensor, tokens: Tensor, alternatives: int) -> DeviceLogprobs:
    chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
    if alternatives == WHOLE_VOCABULARY:
        return DeviceLogprobs(chosen, tokens.new_empty(len(tokens), 0), logprobs)
    top, top_ids = logprobs.topk(min(alternatives, logprobs.shape[1]))
    return DeviceLogprobs(chosen, top_ids, top)
