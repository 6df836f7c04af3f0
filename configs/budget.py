"""Fits batch sizes, the pool and the context to a machine."""

from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

import psutil

from .architecture import Architecture
from .errors import OctavoError
from .layer_budgets import apply_layer_budgets
from .layout import CacheLayout, plan_layout
from .settings import EngineSettings
from .tensors import WHOLE, Shard

GIB = 1 << 30
CPU_POOL_BYTES = 4 * GIB
MOST_PAGES = 1 << 19  # in a tier, unasked: a tiny model's pages would cost more to list than they hold
HOST_TIER_SHARE = 0.4  # of the RAM that is free at the start
CGROUP = Path("/sys/fs/cgroup")


class BatchLimits(NamedTuple):
    rows: int
    tokens: int


def gib(nbytes: float) -> str:
    return f"{nbytes / GIB:.1f} GiB" if nbytes >= GIB else f"{nbytes / (1 << 20):.1f} MiB"


def cache_layout(settings: EngineSettings, model: Architecture, itemsize: int, shard: Shard = WHOLE) -> CacheLayout:
    shapes = [shard.attention(shape) for shape in model.attention_shapes]
    if settings.kv_cache_dtype == "int4" and (model.latent or shapes[0].key_dim % 16):
        raise OctavoError(
            "--kv-cache-dtype int4 does not support MLA, or a head size that 16 does not divide. int8 does."
        )
    return plan_layout(apply_layer_budgets(settings, shapes), settings.kv_cache_dtype, itemsize)


def batch_limits(settings: EngineSettings, gpu_bytes: int | None) -> BatchLimits:
    rows, tokens = (64, 1024) if gpu_bytes is None else (256, 8192 if gpu_bytes > 60 * GIB else 2048)
    if settings.kv_cache_dtype == "int4" and tokens < 8192:  # every slot has exact pages of its own
        rows = min(rows, 64)
    rows = settings.max_num_seqs or rows
    tokens = settings.max_num_batched_tokens or max(tokens, rows)
    return BatchLimits(min(rows, tokens), tokens)


def context_limit(settings: EngineSettings, model: Architecture) -> int:
    if (settings.max_model_len or 0) > model.max_length:
        raise OctavoError(f"--max-model-len {settings.max_model_len} is over the model's {model.max_length}.")
    return settings.max_model_len or model.max_length


def fit_context(settings: EngineSettings, limit: int, layout: CacheLayout, pages: int, chunk: int) -> int:
    """The longest sequence that the pool holds alone. Nothing longer is admitted, so every request can end."""
    fitted = bisect_right(range(1, limit + 1), pages, key=lambda length: layout.peak_pages(length, chunk))
    if fitted < (wanted := settings.max_model_len or 2):
        raise OctavoError(
            f"A context of {wanted} tokens needs {gib(layout.peak_pages(wanted, chunk) * layout.page_bytes)} of "
            f"cache, and the pool has {gib(pages * layout.page_bytes)}, enough for {fitted}. Lower "
            "--max-model-len, give the pool more memory, or use --kv-cache-dtype int8."
        )
    return fitted


def pool_pages(settings: EngineSettings, layout: CacheLayout, room: int, cap: int) -> int:
    """`room` is the bytes that the pool may take, and `cap` the most that it takes unasked."""
    if settings.kv_cache_tokens is None:
        return min(max(0, min(room, cap)) // layout.page_bytes, MOST_PAGES)
    pages = layout.pages_holding(settings.kv_cache_tokens)
    if pages * layout.page_bytes > room:
        raise OctavoError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs {gib(pages * layout.page_bytes)}, "
            f"and {gib(max(room, 0))} is left beside the model."
        )
    return pages


def host_tier_bytes(settings: EngineSettings, layout: CacheLayout, on_gpu: bool, room: int) -> int:
    """For all ranks together."""
    if settings.host_cache_gb is None:
        most = MOST_PAGES * layout.page_bytes * settings.tensor_parallel_size
        return min(int(room * HOST_TIER_SHARE), most) if on_gpu and settings.prefix_caching else 0
    if settings.host_cache_gb and not settings.prefix_caching:
        raise OctavoError("--host-cache-gb needs prefix caching: offloaded pages are found through its index.")
    if settings.host_cache_gb * GIB > room:
        raise OctavoError(f"--host-cache-gb {settings.host_cache_gb:g} is more than the {gib(room)} of free RAM.")
    return int(settings.host_cache_gb * GIB)


def free_ram() -> int:
    """What this process may still allocate, inside its container's limit. File cache counts as free."""
    free = psutil.virtual_memory().available
    for folder, limit_file, used_key in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
        limit = CGROUP / folder / limit_file
        if limit.is_file() and (text := limit.read_text().strip()).isdigit():
            stat = limit.with_name("memory.stat")
            used = dict(map(str.split, stat.read_text().splitlines())) if stat.is_file() else {}
            free = min(free, int(text) - int(used.get(used_key, 0)))
    return free
