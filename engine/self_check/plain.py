"""What the kernels compute, in plain torch and in the dtype of the inputs."""

import torch
from torch import Tensor
from torch.nn import functional

from ...configs.retention import Retention
from ...configs.routing import Routing
from ...configs.settings import CacheFormat
from ...kernels.backend import Rope
from ...kernels.gpu.matmul import Weight, unpack


def rope(x: Tensor, rule: Rope) -> Tensor:
    """Of [positions, heads, dim], from position 0."""
    cos, sin = rule.table[: len(x), None].to(x.dtype).chunk(2, -1)
    first, second = (x[..., ::2], x[..., 1::2]) if rule.adjacent else x.chunk(2, -1)
    turned = first * cos - second * sin, second * cos + first * sin
    return torch.stack(turned, -1).flatten(-2) if rule.adjacent else torch.cat(turned, -1)


def rounded(x: Tensor, cache_format: CacheFormat) -> Tensor:
    """fp32 vectors with about the loss of the format."""
    if cache_format == "auto":
        return x
    step = x.abs().amax(-1, keepdim=True) / {"int8": 127, "fp8": 448, "int4": 7}[cache_format]
    return step * ((x / step).to(torch.float8_e4m3fn).float() if cache_format == "fp8" else (x / step).round())


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, retention: Retention) -> Tensor:
    """Each is [tokens, its heads, its dim], and the queries are those of the last keys."""
    key = torch.arange(len(k), device=q.device)
    query = key[-len(q) :, None]
    visible = (key <= query) & ((key < retention.sink) | (key > query - retention.recent))
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k) * scale
    return torch.einsum("hgqk,khd->qhgd", scores.where(visible, -torch.inf).softmax(-1), v).flatten(1, 2)


def norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gain.to(x.dtype)


def linear(x: Tensor, weight: Weight) -> Tensor:
    matrix = unpack(weight)
    values = matrix.dequantized(x.dtype).to(x.dtype)
    out = functional.linear(x, values, None if matrix.bias is None else matrix.bias.to(x.dtype))
    if not weight.gated:
        return out
    gate, up = out.chunk(2, -1)
    return functional.silu(gate) * up


def expert(x: Tensor, gate_up: Weight, down: Weight, index: int) -> Tensor:
    for weight in (gate_up, down):
        scales = None if weight.scales is None else weight.scales[index]
        x = linear(x, weight._replace(values=weight.values[index], scales=scales))
    return x


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    """The weight that each token gives each expert, the shared ones included."""
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = (scores if bias is None else scores + bias).unflatten(1, (routing.groups, -1))
    if routing.top_groups < routing.groups:
        worths = merits.topk(routing.group_best).values.sum(2, keepdim=True)
        merits = merits.where(worths >= worths.topk(routing.top_groups, 1).values[:, -1:], -torch.inf)
    picks = merits.flatten(1).topk(routing.top_k).indices
    weights = torch.zeros_like(scores).scatter(1, picks, scores.gather(1, picks))
    if routing.renormalize:
        weights /= weights.sum(1, keepdim=True)
    return functional.pad(weights * routing.scale, (0, routing.shared), value=1)
