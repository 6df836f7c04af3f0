"""What each operation should give: dense, in fp64, and sharing no code with the backends."""

import math

import numpy as np
import torch


def norm(x, weight, eps):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def linear(x, weight, bias=None, gated=False):
    y = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    if gated:
        gate, up = y.chunk(2, -1)
        return gate / (1 + (-gate).exp()) * up
    return y


def dequantize(values, scales):
    """fp8 values times one scale a row, or one for every 128 columns of a row."""
    block = torch.arange(values.shape[-1]) // 128 * (scales.shape[-1] > 1)
    return values.double() * scales.double()[..., block]


def rope_angles(positions, dim):
    return torch.arange(positions).double()[:, None] * 10000.0 ** -(torch.arange(0, dim, 2).double() / dim)


def rope(x, adjacent):
    """Turns each pair of [positions, heads, dim] as a complex number."""
    half = x.shape[-1] // 2
    real = torch.arange(half) * (2 if adjacent else 1)
    imaginary = real + (1 if adjacent else half)
    out = x.double().clone()
    turn = torch.exp(1j * rope_angles(len(x), 2 * half))[:, None]
    turned = torch.complex(out[..., real], out[..., imaginary]) * turn
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


def attention(q, k, v, scale, offset, sink=0, recent=math.inf):
    """Query i of [queries, heads, dim] is at position i + offset. Returns the output and the log-sum-exp."""
    q, k, v = (x.double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    i, j = torch.arange(len(q))[:, None, None] + offset, torch.arange(len(k))
    visible = (j <= i) & ((j < sink) | (j > i - recent))
    scores = (torch.einsum("ihd,jhd->ihj", q, k) * scale).where(visible, -math.inf)
    return torch.einsum("ihj,jhd->ihd", scores.softmax(-1).nan_to_num(0), v), scores.logsumexp(-1)


def route(logits, bias, routing):
    """One token's {expert: weight}."""
    logits = logits.double()
    scores = logits.softmax(0) if routing.scoring == "softmax" else logits.sigmoid()
    merit = (scores if bias is None else scores + bias).tolist()
    groups = np.arange(routing.experts).reshape(routing.groups, -1).tolist()
    groups.sort(key=lambda group: -sum(sorted(merit[expert] for expert in group)[-routing.group_best :]))
    allowed = [expert for group in groups[: routing.top_groups] for expert in group]
    picked = sorted(allowed, key=lambda expert: -merit[expert])[: routing.top_k]
    total = scores[picked].sum() if routing.renormalize else 1
    shared = dict.fromkeys(range(routing.experts, routing.experts + routing.shared), 1.0)
    return {expert: float(scores[expert] / total * routing.scale) for expert in picked} | shared


def experts(x, picks, weights, gate_up, down):
    out = torch.zeros(x.shape, dtype=torch.float64)
    for token, place in np.ndindex(*picks.shape):
        expert = picks[token, place]
        out[token] += weights[token, place] * linear(linear(x[token], gate_up[expert], gated=True), down[expert])
    return out


def survivors(logits, temperature, top_k, top_p, min_p):
    """One row's probabilities after the filters."""
    logits = logits.double().numpy()
    p = np.exp((logits - logits.max()) / temperature)
    if 0 < top_k < len(p):
        p[logits < np.sort(logits)[-top_k]] = 0
    if top_p < 1:
        ranked = np.sort(p)[::-1]
        p[p < ranked[np.searchsorted(ranked.cumsum(), top_p * p.sum())]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


def _murmur(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def race(probabilities, key_low, key_high):
    """Each token's perturbed score. The largest is the sample."""
    ids = np.arange(len(probabilities), dtype=np.uint64)
    u = ((_murmur((_murmur(ids ^ key_low % 2**32) + key_high % 2**32) % 2**32) >> 9) + 0.5) / 2**23
    with np.errstate(divide="ignore"):
        return np.log(probabilities) - np.log(-np.log(u))


def hadamard(x):
    """Turns each block of the last dimension. A block is the largest power of two that divides it."""
    size = math.gcd(x.shape[-1], 2**20)
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)])
    return (x.double().unflatten(-1, (-1, size)) @ signs.double()).flatten(-2) / size**0.5


def four_bits(x):
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 8
    return ((x / step).floor().clamp(-8, 7) + 0.5) * step


def four_bit_attention(q, k, v, scale, offset, sink, recent, dtype):
    """`attention` where each query reads the pages before its own in 4 bits, but for token 0."""
    q, k, v = (hadamard(x).to(dtype).double() for x in (q, k, v))
    read_k, read_v, outputs = k.clone(), v.clone(), []
    for start in range(0, len(k), 32):
        first, end = max(start, offset), min(start + 32, len(k))
        if first < end:
            seen = q[first - offset : end - offset], read_k[:end], read_v[:end]
            outputs.append(attention(*seen, scale, first, sink, recent)[0])
        page = slice(max(start, 1), end)
        mean = k[page].mean(0).bfloat16().double()
        read_k[page], read_v[page] = mean + four_bits(k[page] - mean), four_bits(v[page])
    return hadamard(torch.cat(outputs))
