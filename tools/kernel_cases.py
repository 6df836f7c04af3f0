"""What `octavo bench kernels` times: each kernel at a published model's shapes, with its peers."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..configs.layout import AttentionShape, plan_layout
from ..configs.retention import PAGE_TOKENS, Retention, pages_for
from ..configs.settings import CacheFormat
from ..configs.tensors import FP8_BLOCK
from ..kernels.backend import Batch, Bucket, Draws, ExactParts, Matrix, Region, Rope, Rows
from ..kernels.gpu.launches import SUFFIXES
from .kernel_bench import GQA, Bench, Call

MLA = AttentionShape(16, 1, 64, 512, Retention(), latent=True)
K = 1024


class Work(NamedTuple):
    calls: list[Call]  # one for each layer, so that none finds its bytes in L2
    nbytes: int  # that a call must move
    flops: int = 0
    peers: tuple[tuple[str, Callable[[], list[Call]]], ...] = ()
    note: str = ""


class Case(NamedTuple):
    kernel: str
    size: str
    build: Callable[[Bench], Work]
    entry: str | None = None  # the launch table's entry that this case tunes


def attention(
    shape: AttentionShape, cache_format: CacheFormat, sizes: list[int], bench: Bench,
    *, prefill: bool = False, prefix: int = 0, grouped: bool = False, write: bool = False,
) -> Work:  # fmt: skip
    """Decode, as a graph runs it, or else a whole prompt. With `prefix`, every 64 rows start with the same pages."""
    if bench.tiny:
        shape, sizes, prefix = replace(shape, heads=4, kv_heads=1), [40] * len(sizes[:2]), min(prefix, PAGE_TOKENS)
    layout = plan_layout([shape] * bench.layers, cache_format, bench.dtype.itemsize)
    lengths, slots = np.array(sizes, np.int32), np.arange(len(sizes), dtype=np.int32)
    counts = lengths if prefill else np.ones_like(lengths)
    pages = np.arange(len(sizes) * pages_for(max(sizes))).reshape(len(sizes), -1)
    pages[:, : prefix // PAGE_TOKENS] = pages[slots // 64 * 64, : prefix // PAGE_TOKENS]
    held = np.arange(pages.shape[1]) * PAGE_TOKENS < lengths[:, None]
    distinct, pages = np.unique(pages * held, return_inverse=True)
    pages = np.random.default_rng(0).permutation(len(distinct))[pages].reshape(held.shape)

    backend, arena, table = bench.backend(layout), bench.arena(len(distinct), layout), bench.put(pages)
    exact: list[ExactParts | None] = [None] * bench.layers
    if layout.tails:
        tails = bench.arena(len(sizes), layout.tails), bench.put(slots[:, None] + 0 * pages)
        pairs = zip(layout.tails.layers, layout.first_tokens, strict=True)
        exact = [ExactParts(Region(tail, *tails), Region(first, arena, table)) for tail, first in pairs]
    caches = [backend.open_cache(layer, arena, table, part) for layer, part in zip(layout.layers, exact, strict=True)]
    groups = [(slots[first : first + 64], prefix) for first in range(0, len(sizes), 64) if grouped]
    plan = backend.plan(Rows(slots, counts, lengths, groups, None if prefill else Bucket(len(sizes), 1)))
    positions = np.concatenate([np.arange(end - count, end) for end, count in zip(lengths, counts, strict=True)])
    work = {name: bench.put(array) for name, array in plan.items()}
    batch = Batch(bench.put(positions), bench.put(slots.repeat(counts)), work)
    q = bench.random(len(positions), shape.heads, shape.key_dim)
    if write:
        k, rope = q[:, : shape.kv_heads].clone(), Rope(bench.random(max(sizes), shape.key_dim).float(), False)
        calls = [partial(backend.write_kv, q, k, k, rope, cache, batch) for cache in caches]
        return Work(list(calls), 2 * q.nbytes + 4 * k.nbytes)

    latent = bench.random(len(q), shape.heads, shape.value_dim) if shape.latent else None
    calls = [partial(backend.attend, q, cache, batch, 0.02, latent) for cache in caches]
    flops = 2 * int((positions + 1).sum()) * shape.heads * (shape.key_dim + shape.value_dim * (1 + shape.latent))
    peers = []
    if cache_format == "auto" and not shape.latent:
        if len(set(sizes)) == 1 and not prefix:
            peers.append(("cuDNN" if prefill else "torch", partial(_torch_attention, bench, shape, sizes, q)))
        if not prefill and not bench.tiny and importlib.util.find_spec("flashinfer"):
            peers.append(("FlashInfer", partial(_flashinfer_decode, bench, shape, pages[held], lengths, q)))
    return Work(list(calls), len(distinct) * layout.layers[0].nbytes, flops, tuple(peers))


def _torch_attention(bench: Bench, shape: AttentionShape, sizes: list[int], q: Tensor) -> list[Call]:
    """On keys that are contiguous and not paged."""
    q = q.unflatten(0, (len(sizes), -1)).transpose(1, 2)
    causal = q.shape[2] > 1

    def attend(k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if causal and not bench.tiny else SDPBackend.FLASH_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    size = 2, len(sizes), shape.kv_heads, sizes[0], shape.key_dim
    return [partial(attend, *bench.random(*size)) for _ in range(bench.layers)]


def _flashinfer_decode(
    bench: Bench, shape: AttentionShape, pages: np.ndarray, lengths: np.ndarray, q: Tensor
) -> list[Call]:
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=bench.device)
    wrapper = importlib.import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper
    decoder = wrapper(workspace, "HND", use_tensor_cores=True)
    tables = np.cumsum([0, *-(-lengths // PAGE_TOKENS)]), pages, (lengths - 1) % PAGE_TOKENS + 1
    sizes = shape.heads, shape.kv_heads, shape.key_dim, PAGE_TOKENS
    decoder.plan(*map(bench.put, tables), *sizes, q_data_type=bench.dtype, kv_data_type=bench.dtype)
    size = int(pages.max()) + 1, 2, shape.kv_heads, PAGE_TOKENS, shape.key_dim
    return [partial(decoder.run, q, bench.random(*size)) for _ in range(bench.layers)]


def expanded_prefill(tokens: int, bench: Bench) -> Work:
    tokens, heads = (20, 1) if bench.tiny else (tokens, 16)
    backend, (q, k, v) = bench.backend(), (bench.random(tokens, heads, dim) for dim in (192, 192, 128))

    def call() -> Tensor:
        out = torch.zeros_like(v, dtype=torch.float32)
        backend.attend_dense(q, k, v, 0.07, 0, out, out.new_full((tokens, heads), -torch.inf))
        return out

    return Work([call], 2 * (q.nbytes + v.nbytes), tokens * (tokens + 1) * heads * (192 + 128))


def experts(tokens: int, fp8: bool, bench: Bench) -> Work:
    """DeepSeek-V2-Lite's, picked evenly at random."""
    tokens, count, top_k, hidden, inner = (2, 2, 1, 128, 128) if bench.tiny else (tokens, 64, 6, 2048, 1408)
    backend, x = bench.backend(), bench.random(tokens, hidden)
    picks = bench.random(tokens, count).topk(top_k).indices.int()

    def matrix(outputs: int, inputs: int) -> Matrix:
        values = bench.random(count, outputs, inputs)
        scales = values.new_full((count, outputs, inputs // FP8_BLOCK), 0.02, dtype=torch.float32)
        return Matrix(values.to(torch.float8_e4m3fn), None, scales) if fp8 else Matrix(values * 0.02)

    weights, hit = bench.random(tokens, top_k).float(), len(picks.unique())
    layers = [
        (backend.pack(matrix(2 * inner, hidden), gated=True), backend.pack(matrix(hidden, inner)))
        for _ in range(bench.layers)
    ]
    calls: list[Call] = [partial(backend.experts, x, picks, weights, *layer) for layer in layers]
    size = 3 * hidden * inner
    return Work(calls, hit * size * (1 if fp8 else x.itemsize), 2 * picks.numel() * size, note=f"{hit} experts")


def fp8_linear(tokens: int, bench: Bench) -> Work:
    """Llama-3.1-8B's output projection, which is narrow enough to need slices at few tokens."""
    tokens, size = (2, 256) if bench.tiny else (tokens, 4096)
    backend, x = bench.backend(), bench.random(tokens, size)
    scales = x.new_full((size, 1), 0.02, dtype=torch.float32)
    # Four times the layers, since four of these would fit in L2.
    matrices = [Matrix(bench.random(size, size).to(torch.float8_e4m3fn), None, scales) for _ in range(4 * bench.layers)]
    calls: list[Call] = [partial(backend.linear, x, backend.pack(matrix)) for matrix in matrices]
    return Work(calls, size * size, 2 * tokens * size * size)


def norm(tokens: int, bench: Bench) -> Work:
    x, residual = bench.random(2, 1 if bench.tiny else tokens, 4096)
    return Work([partial(bench.backend().norm, x, x[0].clone(), 1e-5, residual)] * bench.layers, 4 * x.nbytes)


def sample(rows: int, top_k: int, top_p: float, bench: Bench) -> Work:
    logits = 3 * bench.random(*((1, 500) if bench.tiny else (rows, 128256))).float()
    ones, keys = logits.new_ones(len(logits)), bench.put(np.arange(len(logits)))
    draws = Draws(ones, ones.int() * top_k, ones * top_p, ones * 0, keys, keys)
    return Work([partial(bench.backend().sample, logits, draws)] * bench.layers, logits.nbytes)


def every_case() -> list[Case]:
    batches = {"64x8K": [8 * K] * 64, "1x128K": [128 * K], "8x32K": [32 * K] * 8, "256x1K": [K] * 256}
    batches |= {"1x128K + 31x4K": [128 * K] + [4 * K] * 31, "1x500": [500]}
    cases = []
    for form in ("auto", "int8", "fp8", "int4"):
        name, suffix = "bf16" if form == "auto" else form, SUFFIXES[form]
        tunes = {kind: None if form == "fp8" else kind + suffix for kind in ("decode", "prefill")}
        for size, sizes in batches.items():
            cases.append(Case(f"GQA decode, {name}", size, partial(attention, GQA, form, sizes), tunes["decode"]))
        for count, grouped in ((1, False), (1, True), (4, False), (4, True)):
            build = partial(attention, GQA, form, [8 * K + 256] * 64 * count, prefix=8 * K, grouped=grouped)
            size = f"{count}x64 rows on 8K, read " + ("once" if grouped else "by each")
            cases.append(Case(f"Shared prefix, {name}", size, build))
        for length in (2, 8, 32):
            build = partial(attention, GQA, form, [length * K], prefill=True)
            cases.append(Case(f"GQA prefill, {name}", f"{length}K", build, tunes["prefill"]))
        if form in ("auto", "int8"):
            for heads, kind in ((16, "decode"), (128, "prefill")):
                build = partial(attention, replace(MLA, heads=heads), form, [4 * K] * 128)
                cases.append(Case(f"MLA decode, {name}", f"{heads} heads, 128x4K", build, f"latent_{kind}{suffix}"))
            build = partial(attention, GQA, form, [8 * K], prefill=True, write=True)
            cases.append(Case(f"RoPE and KV write, {name}", "8K", build))
    kinds = {"MHA": replace(GQA, kv_heads=32), "GQA": GQA, "MQA": replace(GQA, kv_heads=1)}
    for size, shape in (kinds | {"MLA": replace(MLA, heads=32)}).items():
        cases.append(Case("32 heads, 32x4K", size, partial(attention, shape, "auto", [4 * K] * 32)))
    cases.append(Case("Expanded MLA prefill", "8K", partial(expanded_prefill, 8 * K), "dense"))
    for name, suffix in (("bf16", ""), ("fp8", "_8bit")):
        for tokens, tile in ((1, 16), (32, 16), (128, 32), (256, 64), (8 * K, 128)):
            build = partial(experts, tokens, name == "fp8")
            cases.append(Case(f"Experts, {name}", f"{tokens} tokens", build, f"matmul_{tile}{suffix}"))
    cases += [Case("Linear, fp8", f"{tokens} tokens", partial(fp8_linear, tokens)) for tokens in (1, 128, 512, 8 * K)]
    cases += [Case("Add and norm", f"{tokens} tokens", partial(norm, tokens)) for tokens in (1, 8 * K)]
    for rows in (1, 256):
        for top_k, top_p in ((50, 0.9), (0, 0.9), (0, 1)):
            size = f"{rows} rows, top-k {top_k}, top-p {top_p}"
            cases.append(Case("Sampling", size, partial(sample, rows, top_k, top_p)))
    return cases
