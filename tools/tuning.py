"""`octavo bench kernels --tune`: searches for better tiles, and writes them to the launch table."""

import json
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from rich.console import RenderableType
from torch import Tensor
from triton.errors import TritonError

from ..configs.errors import OctavoError
from ..kernels.gpu import attention, dense, matmul
from ..kernels.gpu.launches import TABLE, Entries, write_table
from .kernel_bench import Bench
from .kernel_cases import Case, every_case
from .output import progress_bar, table

TUNING_SECONDS = 360
WORTHWHILE = 0.98  # a tile must beat the table's by more than the noise


@torch.inference_mode()
def run(rehearse: bool) -> dict[str, Any]:
    """Tries the neighbours of each entry, field by field, and keeps what helps."""
    bench, cases = Bench.open(rehearse), every_case()[: 1 if rehearse else None]
    launches, deadline, gains = bench.backend().launches, time.monotonic() + TUNING_SECONDS, {}
    entries = dict(launches.entries)
    with progress_bar() as bar:
        for name in bar.track(list(dict.fromkeys(case.entry for case in cases if case.entry))):
            own = [case for case in cases if case.entry == name]
            first, expected = _score(bench, own, entries)
            best = first
            for field in list(entries[name])[-1 if bench.tiny else 0 :]:
                for tile in _neighbours(entries[name], field):
                    if time.monotonic() > deadline:
                        break
                    seconds = _try(bench, own, entries | {name: tile}, expected)
                    if seconds < WORTHWHILE * best:
                        best, entries[name] = seconds, tile
            gains[name] = first / best
    generation, is_complete = launches.gpu.generation, time.monotonic() <= deadline
    return bench.machine | {"generation": generation, "entries": entries, "speedups": gains, "complete": is_complete}


def _neighbours(tile: dict[str, int], field: str) -> Iterator[dict[str, int]]:
    value = tile[field]
    # A matmul's tokens name its entry, and the model's heads decide how many queries an item has.
    values = {"stages": (value - 1, value + 1), "tokens": (), "queries": ()}.get(field, (value // 2, value * 2))
    yield from (tile | {field: value} for value in values if value >= (16 if field in ("keys", "depth") else 1))
    if field == "warps" and "programs" in tile:
        # More programs of fewer warps fit a multiprocessor, so neither change may help without the other.
        fewer = [(value // 2, tile["programs"] * factor) for factor in (2, 3)]
        for warps, programs in [*fewer, (value * 2, tile["programs"] // 2), (value * 2, tile["programs"] // 3)]:
            if warps and programs:
                yield tile | {"warps": warps, "programs": programs}


def _try(bench: Bench, cases: Sequence[Case], entries: Entries, expected: list[Tensor]) -> float:
    """Infinite for tiles that do not compile, or spill, or change a result."""
    spilling = _spilling_kernels()
    try:
        seconds, results = _score(bench, cases, entries)
    except (TritonError, RuntimeError):
        return math.inf
    errors = [(new - old).norm() / old.norm() for new, old in zip(results, expected, strict=True)]
    return seconds if _spilling_kernels() == spilling and all(error < 0.02 for error in errors) else math.inf


def _score(bench: Bench, cases: Sequence[Case], entries: Entries) -> tuple[float, list[Tensor]]:
    timings = []
    for case in cases:
        torch.manual_seed(0)
        try:
            timings.append(bench.time(case.build(replace(bench, entries=entries)).calls))
        except OctavoError:  # this GPU has no FP8
            return 1, []
    return statistics.geometric_mean(seconds for seconds, _ in timings), [result for _, result in timings]


def _spilling_kernels() -> int:
    functions = attention._paged_kernel, dense._dense_kernel, matmul._matmul_kernel
    caches = [cache for function in functions for cache, *_ in getattr(function, "device_caches", {}).values()]
    return sum(getattr(kernel, "n_spills", 0) > 0 for cache in caches for kernel in cache.values())


def save(report: dict[str, Any]) -> None:
    try:
        write_table(json.loads(TABLE.read_bytes()) | {report["generation"]: report["entries"]}, TABLE)
    except OSError as error:
        raise OctavoError(f"Cannot write the launch table: {error}") from None


def render(report: dict[str, Any]) -> RenderableType:
    rows = ([name, str(report["entries"][name]), f"{gain:.2f}x"] for name, gain in report["speedups"].items())
    return table(f"Tiles for {report['gpu']}", ["Entry", "Tile", "Speed-up"], rows, labels=2)
