"""What the server says in its log: a summary at the start, and a status line while it has work."""

from typing import Any

from .. import __version__
from ..configs.budget import size_text
from ..configs.layer_budgets import band_tokens
from ..configs.settings import EngineSettings
from .dispatcher import Dispatcher


def summary(
    settings: EngineSettings, dispatcher: Dispatcher, generated_key: str | None, host: str, port: int
) -> list[str]:
    info = dispatcher.info
    defaults = ", ".join(f"{name} {value}" for name, value in dispatcher.prompter.defaults.items())
    ranks = f"each of {settings.tensor_parallel_size} x " * (settings.tensor_parallel_size > 1)
    budgets = ",".join(map(str, band_tokens(settings)))
    host_tier = f"up to {size_text(info.host_pages * info.page_bytes)}" if info.host_pages else "off"
    return [
        f"Octavo   {__version__}",
        f"Model    {settings.model}: {size_text(info.weight_bytes)} of {info.dtype} weights "
        f"on {ranks}{info.device}, {info.backend} kernels",
        f"Cache    {size_text(info.device_pages * info.page_bytes)} for {info.kv_cache_tokens:,} tokens in "
        f"{info.cache_dtype}; host tier {host_tier}",
        *([f"Budgets  bands of layers keep only {budgets} tokens"] if budgets else []),
        f"Limits   {info.max_model_len:,} tokens of context, {info.max_num_seqs} sequences, "
        f"{info.max_num_batched_tokens:,} tokens a step",
        f"Defaults {defaults}",
        *([f"API key  {generated_key} (generated; set OCTAVO_API_KEY to choose one)"] if generated_key else []),
        f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}",
    ]


def status(before: dict[str, Any], now: dict[str, Any], seconds: float) -> str:
    """From two snapshots of the metrics."""

    def gained(key: str) -> int:
        return now[key] - before[key]

    hits = gained("device_hit_tokens") + gained("host_hit_tokens")
    return (
        f"{gained('prompt_tokens') / seconds:,.0f} tok/s in, {gained('generated_tokens') / seconds:,.0f} out; "
        f"{now['running']} running, {now['waiting']} waiting, {gained('preemptions')} preempted; "
        f"cache {now['pages_used'] / now['device_pages']:.0%} in use, {hits / (gained('queried_tokens') or 1):.0%} hits"
    )
