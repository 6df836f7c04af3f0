"""Trains merged attention layers to do what the originals did. Nothing else in the model changes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from .dense import DenseModel

# Of each tensor's own size, as the projections differ widely in scale.
LAYER_RATE = 0.015
MODEL_RATE = 0.005
WARM_UP_STEPS = 5


def distill(
    model: DenseModel,
    merged: Mapping[int, Any],
    passages: Sequence[list[int]],
    layer_steps: int,
    steps: int,
    progress: Progress,
) -> None:
    """A step takes one passage. Layers are first trained alone, which is cheap, then together on the KL."""
    if not (layer_steps or steps):
        return
    walks = [model.walk(model.embed(passage)) for passage in passages[: max(layer_steps, steps)]]
    # The passages go through the model abreast, so that only one layer's inputs exist at a time.
    for index in progress.track(range(len(model.layers)), description="Distilling each layer"):
        inputs = [next(walk) for walk in walks]
        if index in merged and layer_steps:
            _match_outputs(model, index, merged[index], inputs[:layer_steps], layer_steps)
    finals = [next(walk) for walk in walks]
    for step in progress.track(_descend(merged.values(), MODEL_RATE, steps), steps, description="Distilling the model"):
        _match_predictions(model, merged, passages[step % len(finals)], finals[step % len(finals)])


def _match_outputs(model: DenseModel, index: int, attention: Any, inputs: Sequence[Tensor], steps: int) -> None:
    wanted = [model.attention(index, hidden) for hidden in inputs]
    for step in _descend([attention], LAYER_RATE, steps):
        with torch.enable_grad():
            got = model.attention(index, inputs[step % len(inputs)], attention)
            (got.float() - wanted[step % len(inputs)]).square().mean().backward()


@torch.enable_grad()
def _match_predictions(model: DenseModel, merged: Mapping[int, Any], passage: list[int], wanted: Tensor) -> None:
    *_, final = model.walk(model.embed(passage), swapped=merged)
    # The gradient stops at the head's input first, so that only one block of logits exists at a time.
    cut = final.detach().requires_grad_()
    for part in model.divergences(wanted, cut):
        part.backward()
    final.backward(cut.grad)


def _descend(modules: Iterable[Any], rate: float, steps: int) -> Iterator[int]:
    """Yields each step, for which the caller leaves gradients, and applies them."""
    tensors = [tensor for module in modules for tensor in module.requires_grad_().parameters()]
    rates = [rate * float(tensor.square().mean().sqrt()) for tensor in tensors]
    optimizer = torch.optim.Adam([{"params": tensor} for tensor in tensors], betas=(0.9, 0.95), eps=1e-12, fused=True)
    for step in range(steps):
        yield step
        for group, peak in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = peak * min((step + 1) / WARM_UP_STEPS, 1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
