"""The self-check's matmuls, on the model's own weights. Each check returns its errors as shares of their bounds."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...kernels.backend import Matrix
from ...kernels.gpu.matmul import Weight
from ...models.decoder import Decoder
from ...models.mlp import Mixture
from ..graphs import PADDING_SLOT
from . import plain
from .attention import Random
from .bounds import share_of_bound

MOST_TOKENS = 2048  # from which every kernel has its largest tile
HEAD_ROWS = 4096
ROUTED_TOKENS, PADDED_TOKENS = 100, 28
MOST_REROUTED = 0.1  # of the tokens. Rounding can swap two experts of almost equal merit, about once in 10,000 tokens.


def check_linear_layers(model: Decoder, random: Random, most_tokens: int) -> list[float]:
    """A norm with its residual, the start of the head, and a matrix of each size that the layers have."""
    backend, tokens = model.backend, min(most_tokens, MOST_TOKENS)
    x, residual = random(2, tokens, len(model.norm))
    shares = _at_every_size(
        x,
        lambda x: backend.norm(x, model.norm, model.eps, residual[: len(x)].clone()),
        lambda x: plain.norm(x + residual, model.norm, model.eps),
    )
    head = backend.pack(Matrix(model.head.values[:HEAD_ROWS]))
    shares += _at_every_size(x, partial(backend.logits, weight=head), partial(plain.linear, weight=head))
    for weight in _distinct_matrices(model):
        x = random(tokens, weight.size[1])
        shares += _at_every_size(x, partial(backend.linear, weight=weight), partial(plain.linear, weight=weight))
    return shares


def check_experts(mixture: Mixture, random: Random, most_tokens: int) -> list[float]:
    """Routing, and then a few of the experts with made-up picks: plain torch would be slow over hundreds."""
    backend, routing, tokens = mixture.backend, mixture.routing, min(most_tokens, MOST_TOKENS)
    logits = random(ROUTED_TOKENS + PADDED_TOKENS, routing.experts, dtype=torch.float32)
    slots = logits.new_zeros(len(logits), dtype=torch.int32)
    slots[ROUTED_TOKENS:].fill_(PADDING_SLOT)
    picks, weights = (x.cpu() for x in backend.route(logits, mixture.selection_bias, routing, slots))
    expected = plain.route(logits, mixture.selection_bias, routing).cpu()
    expected[ROUTED_TOKENS:] = 0
    by_expert = ((picks[:, :, None] == torch.arange(expected.shape[1])) * weights[:, :, None]).sum(1)
    rerouted = ~torch.isclose(by_expert, expected, rtol=0.01, atol=0).all(1)

    last = routing.experts + routing.shared - 1
    picks = random(tokens, routing.picks, 3).argmax(2).int() * last // 2  # the first, middle or last
    weights, x = random(tokens, routing.picks).float().sigmoid(), random(tokens, mixture.down.size[0])

    def ours(x: Tensor) -> Tensor:
        return backend.experts(x, picks[: len(x)], weights[: len(x)], mixture.gate_up, mixture.down, routing.shared)

    def theirs(x: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert in {0, last // 2, last}:
            share = (weights * (picks == expert)).sum(1, keepdim=True)
            out += share.to(x.dtype) * plain.expert(x, mixture.gate_up, mixture.down, expert)
        return out

    return [float(rerouted.float().mean()) / MOST_REROUTED, *_at_every_size(x, ours, theirs)]


def _distinct_matrices(model: Decoder) -> list[Weight]:
    """FP8 matrices of different sizes have kernels of their own."""
    owners = [
        part for block in model.blocks for part in (block.attention, block.mlp, getattr(block.mlp, "shared", None))
    ]
    weights = [x for owner in filter(None, owners) for x in vars(owner).values() if isinstance(x, Weight)]
    return list({(x.size, x.gated, x.values.dtype): x for x in reversed(weights) if x.values.dim() == 2}.values())


def _at_every_size(x: Tensor, ours: Callable[[Tensor], Tensor], theirs: Callable[[Tensor], Tensor]) -> list[float]:
    """A kernel's tile depends on the number of tokens, rounded up to a power of two."""
    exact, in_dtype = theirs(x.float()), theirs(x)
    sizes = {min(1 << power, len(x)) for power in range(len(x).bit_length() + 1)}
    results = [(ours(x[:size]), exact[:size], in_dtype[:size]) for size in sizes]
    return [share_of_bound(*map(torch.cat, zip(*results, strict=True)))]
