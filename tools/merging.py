"""Fits an attention layer with fewer KV heads to what the original does on some text."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..configs.architecture import Architecture
from .dense import DenseModel

RIDGE = 0.01
TINY = 1e-12


def obstacle(model: Architecture) -> str | None:
    """Why this model's KV heads cannot be merged, if they cannot."""
    if model.latent:
        return "MLA already keeps one latent for all heads"
    if model.head_norms:
        return "it norms each query and key, so a merge cannot be folded into the projections"
    if all(shape.kv_heads == 1 for shape in model.attention_shapes):
        return "it has one KV head already"
    return None


def fewer_heads(kv_heads: int) -> int:
    """The gentlest merge: the next count down that divides this one."""
    return max(count for count in range(1, kv_heads) if kv_heads % count == 0)


def merge(model: DenseModel, index: int, kv_heads: int, inputs: Sequence[Tensor]) -> Any:
    """Each run of neighbouring KV heads becomes one. `inputs` are the layer's. The result is in fp32."""
    original = model.originals[index]
    merged = copy.deepcopy(original, {id(original.config): original.config}).float()
    normed = model.layers[index].input_layernorm(torch.cat(list(inputs), 1))[0].float()
    members = model.shapes[index].kv_heads // kv_heads
    _merge_keys(merged, normed, kv_heads, members)
    _merge_values(merged, normed, kv_heads, members)
    _refit_output(model, index, merged, inputs)
    return merged


def _merge_keys(attention: Any, normed: Tensor, groups: int, members: int) -> None:
    """RoPE turns a pair of channels as a complex number, so only a complex factor on a pair commutes with
    it. Each member's pair is fitted as a multiple of one shared pair, and its queries take the factor."""
    half = attention.head_dim // 2

    def pairs(channels: Tensor) -> Tensor:
        """[..., channels] to complex [..., groups, members, query heads of a member, pairs]."""
        split = channels.unflatten(-1, (groups, members, -1, 2, half))
        return torch.complex(split[..., 0, :], split[..., 1, :])

    def channels(pairs: Tensor) -> Tensor:
        return torch.cat([pairs.real, pairs.imag], -1).flatten(1)

    keys = pairs(attention.k_proj(normed))[..., 0, :]  # [tokens, groups, members, pairs]
    # An error in a key matters as much as the queries that meet it are large.
    weight = pairs(attention.q_proj(normed)).abs().square().mean(0).sum(2).add(TINY).sqrt()
    covariance = torch.einsum("tgmp,tgnp->gpmn", keys * weight, (keys * weight).conj())
    direction = torch.linalg.eigh(covariance).eigenvectors[..., -1].mT  # [groups, members, pairs]
    mix = direction.conj() * weight
    # The shared key keeps its members' size, which 8-bit and 4-bit caches rely on.
    energy = (keys * mix).sum(2).abs().square().mean(0)
    gain = ((keys.abs().square().mean((0, 2)) + TINY) / (energy + TINY)).sqrt()[:, None]
    factor = (direction / weight / gain).conj()
    attention.k_proj = _linear(
        channels((pairs(_matrix(attention.k_proj)) * (mix * gain)[:, :, None]).sum(2)), attention.k_proj
    )
    attention.q_proj = _linear(channels(pairs(_matrix(attention.q_proj)) * factor[:, :, None]), attention.q_proj)


def _merge_values(attention: Any, normed: Tensor, groups: int, members: int) -> None:
    """Keeps the directions of the members' values that matter most after `o_proj`, which unpacks them."""
    dim = attention.head_dim
    output = attention.o_proj.weight.unflatten(1, (groups, members, -1, dim))
    metric = torch.einsum("ogmhd,ogmhe->gmde", output, output)
    floor = 1e-4 * metric.diagonal(dim1=-2, dim2=-1).mean() + TINY
    root = torch.linalg.cholesky(metric + floor * torch.eye(dim, device=metric.device))
    values = attention.v_proj(normed).unflatten(1, (groups, members, dim))
    weighted = torch.einsum("tgmd,gmde->gtme", values, root).flatten(2)
    basis = torch.linalg.eigh(weighted.mT @ weighted).eigenvectors[..., -dim:]
    gain = (values.square().mean((0, 2, 3)) + TINY) / ((weighted @ basis).square().mean((1, 2)) + TINY)
    basis, gain = basis.unflatten(1, (members, dim)), gain.sqrt()[:, None, None, None]
    pack, unpack = root @ basis * gain, torch.linalg.solve(root.mT, basis) / gain
    matrix = _matrix(attention.v_proj).unflatten(1, (groups, members, dim))
    attention.v_proj = _linear(torch.einsum("igmd,gmde->ige", matrix, pack).flatten(1), attention.v_proj)
    attention.o_proj.weight.copy_(torch.einsum("ogmhd,gmde->ogmhe", output, unpack).flatten(1))


def _refit_output(model: DenseModel, index: int, merged: Any, inputs: Sequence[Tensor]) -> None:
    """Ridge regression of what the merge got wrong on the heads' new outputs."""
    seen: list[Tensor] = []
    with merged.o_proj.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0])):
        errors = [model.attention(index, each)[0] - model.attention(index, each, merged)[0] for each in inputs]
    heads = torch.cat(seen).float()
    gram = heads.T @ heads
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + TINY)
    merged.o_proj.weight += torch.linalg.solve(gram, heads.T @ torch.cat(errors).float()).T


def _matrix(linear: nn.Linear) -> Tensor:
    """[inputs, outputs], with the bias as one more input."""
    return linear.weight.T if linear.bias is None else torch.cat([linear.weight.T, linear.bias[None]])


def _linear(matrix: Tensor, like: nn.Linear) -> nn.Linear:
    linear = nn.Linear(like.in_features, matrix.shape[1], like.bias is not None, device="meta")
    linear.weight = nn.Parameter(matrix[: like.in_features].T.contiguous(), requires_grad=False)
    if like.bias is not None:
        linear.bias = nn.Parameter(matrix[-1].clone(), requires_grad=False)
    return linear
