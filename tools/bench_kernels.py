"""Times the Triton kernels against the GPU's measured ceilings and their peers, and tunes their tiles."""

import json
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
import triton
from rich.console import RenderableType
from torch import Tensor
from triton.errors import TritonError

from ..configs.errors import OctavoError
from ..engine.device import open_device
from ..kernels.gpu import attention, dense, matmul
from ..kernels.gpu.launches import TABLE, Entries, write_table
from .kernel_cases import Bench, Call, Case, every_case
from .output import progress_bar, table

TUNING_SECONDS = 360
WORTHWHILE = 0.98  # a tile must beat the table's by more than the noise


@torch.inference_mode()
def run(tune: bool, rehearse: bool) -> dict[str, Any]:
    device = open_device("cpu" if rehearse else "cuda")
    bench, cases = Bench(device.torch_device), every_case()
    if rehearse:  # the first size of each kernel
        cases = [case for case in cases if case is next(same for same in cases if same.kernel == case.kernel)]
    report: dict[str, Any] = {"gpu": device.name, "torch": torch.__version__, "triton": triton.__version__}
    if tune:
        return report | _tune(bench, cases[:1] if rehearse else cases)
    report["ceilings"] = ceilings = _ceilings(bench)
    with progress_bar() as bar:
        return report | {"kernels": [_measure(bench, case, ceilings) for case in bar.track(cases)]}


def _time(bench: Bench, calls: Sequence[Call]) -> tuple[float, Tensor]:
    """The median seconds of a call, replayed in a graph so that the host's time does not count, and a result."""
    device, rounds = open_device(bench.device.type), 1 if bench.tiny else 4
    replay = device.capture(lambda: [call() for call in [*calls] * rounds].pop())
    marks, result = [device.mark()], replay()
    for _ in range(0 if bench.tiny else 8):
        marks.append(device.mark())
        replay()
    marks.append(device.mark())
    marks[-1].synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))
    return milliseconds / 1000 / rounds / len(calls), result.float().clone()


def _ceilings(bench: Bench) -> dict[str, float]:
    size = 64 if bench.tiny else 8192
    source, target, square = bench.random(8, size, size), bench.random(8, size, size), bench.random(size, size)
    return {
        "copy_gb_per_s": 2 * source.nbytes / _time(bench, [lambda: target.copy_(source)[0, 0]])[0] / 1e9,
        "matmul_tflops": 2 * size**3 / _time(bench, [lambda: square @ square.T])[0] / 1e12,
    }


def _measure(bench: Bench, case: Case, ceilings: dict[str, float]) -> dict[str, Any]:
    row: dict[str, Any] = {"kernel": case.kernel, "size": case.size}
    try:
        work = case.build(bench)
        seconds, _ = _time(bench, work.calls)
    except (OctavoError, torch.OutOfMemoryError) as error:
        return row | {"skipped": str(error).partition(". ")[0]}
    gb_per_s, tflops = work.nbytes / seconds / 1e9, work.flops / seconds / 1e12
    row |= {"microseconds": seconds * 1e6, "gb_per_s": gb_per_s, "tflops": tflops, "note": work.note, "peers": {}}
    row |= {"of_copy": gb_per_s / ceilings["copy_gb_per_s"], "of_matmul": tflops / ceilings["matmul_tflops"]}
    for name, build in work.peers:
        try:
            row["peers"][name] = {"microseconds": _time(bench, build())[0] * 1e6}
        except Exception as error:  # a peer that cannot run here costs only its own figure
            row["peers"][name] = {"failed": str(error)[:200]}
    return row


def _tune(bench: Bench, cases: Sequence[Case]) -> dict[str, Any]:
    """Varies one field of an entry at a time, and keeps what helps."""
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
    return {"generation": generation, "entries": entries, "speedups": gains, "complete": is_complete}


def _neighbours(tile: dict[str, int], field: str) -> Iterator[dict[str, int]]:
    value = tile[field]
    # A matmul's tokens name its entry, and the model's heads decide how many queries an item has.
    values = {"stages": (value - 1, value + 1), "tokens": (), "queries": ()}.get(field, (value // 2, value * 2))
    return (tile | {field: value} for value in values if value >= (16 if field in ("keys", "depth") else 1))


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
            timings.append(_time(bench, case.build(Bench(bench.device, entries)).calls))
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
    if "entries" in report:
        rows = ([name, str(report["entries"][name]), f"{gain:.2f}x"] for name, gain in report["speedups"].items())
        return table(f"Tiles for {report['gpu']}", ["Entry", "Tile", "Speed-up"], rows, labels=2)
    copy, multiply = report["ceilings"].values()
    title = f"{report['gpu']} copies {copy:,.0f} GB/s and multiplies {multiply:,.0f} TFLOP/s"
    header = ["Kernel", "Size", "µs", "GB/s", "Of copy", "TFLOP/s", "Of matmul", "Against peers"]
    return table(title, header, map(_cells, report["kernels"]), labels=2)


def _cells(row: dict[str, Any]) -> list[str]:
    if "skipped" in row:
        return [row["kernel"], row["size"], *[""] * 5, row["skipped"]]
    peers = ", ".join(
        f"{name} failed" if "failed" in peer else f"{peer['microseconds'] / row['microseconds']:.2f}x {name}"
        for name, peer in row["peers"].items()
    )
    figures = "{microseconds:,.1f} {gb_per_s:,.0f} {of_copy:.0%} {tflops:,.0f} {of_matmul:.0%}".format_map(row)
    return [row["kernel"], ", ".join(filter(None, (row["size"], row["note"]))), *figures.split(), peers]
