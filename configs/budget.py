"""Fits batch sizes, the pool and the context to a machine."""

from bisect import bisect_right
from typing import NamedTuple

from .errors import OctavoError
from .layout import CacheLayout
from .settings import EngineSettings

GIB = 1 << 30
CPU_POOL_BYTES = 4 * GIB
MAX_DRAFTS = 7
SHORT_ROW = 1 + MAX_DRAFTS  # the most tokens in a decode row: the last one sampled, and drafts
MAX_DRAFT_ROWS = 16
MOST_PAGES = 1 << 19  # in a tier, unasked: a tiny model's pages would cost more to list than they hold
HOST_TIER_SHARE = 0.4  # of the RAM that is free at the start
HOST_TIER_POOLS = 4  # unasked, the host tier grows to at most this many times the device tier


class BatchLimits(NamedTuple):
    rows: int
    tokens: int


def size_text(count: float) -> str:
    power = next((power for power in (3, 2, 1) if count >= 1024**power), 0)
    return f"{count / 1024**power:,.{min(power, 2)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def batch_limits(settings: EngineSettings, gpu_bytes: int | None) -> BatchLimits:
    rows, tokens = (64, 1024) if gpu_bytes is None else (256, 8192 if gpu_bytes > 60 * GIB else 2048)
    if settings.kv_cache_dtype == "int4" and tokens < 8192:  # every slot has exact pages of its own
        rows = min(rows, 64)
    rows = settings.max_num_seqs or rows
    tokens = settings.max_num_batched_tokens or max(tokens, rows)
    return BatchLimits(min(rows, tokens), tokens)


def fit_context(settings: EngineSettings, limit: int, layout: CacheLayout, pages: int, chunk: int) -> int:
    """The longest sequence that the pool holds alone. Nothing longer is admitted, so every request can end."""
    fitted = bisect_right(range(1, limit + 1), pages, key=lambda length: layout.peak_pages(length, chunk))
    if fitted < (wanted := settings.max_model_len or 2):
        raise OctavoError(
            f"A context of {wanted} tokens needs {size_text(layout.peak_pages(wanted, chunk) * layout.page_bytes)} of "
            f"cache, and the pool has {size_text(pages * layout.page_bytes)}, enough for {fitted}. Lower "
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
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs {size_text(pages * layout.page_bytes)}, "
            f"and {size_text(max(room, 0))} is left beside the model."
        )
    return pages


def host_tier_bytes(settings: EngineSettings, layout: CacheLayout, device_pages: int, on_gpu: bool, room: int) -> int:
    """The most that it may grow to, for all ranks together."""
    if settings.host_cache_gb is None:
        most = min(HOST_TIER_POOLS * device_pages, MOST_PAGES) * layout.page_bytes * settings.tensor_parallel_size
        return min(int(room * HOST_TIER_SHARE), most) if on_gpu and settings.prefix_caching else 0
    if settings.host_cache_gb and not settings.prefix_caching:
        raise OctavoError("--host-cache-gb needs prefix caching: offloaded pages are found through its index.")
    if settings.host_cache_gb * GIB > room:
        raise OctavoError(f"--host-cache-gb {settings.host_cache_gb:g} is more than the {size_text(room)} of free RAM.")
    return int(settings.host_cache_gb * GIB)
