"""`octavo bench kernels`: times the Triton kernels against the GPU's measured ceilings and their peers."""

from typing import Any

import torch
from rich.console import RenderableType

from ..configs.errors import OctavoError
from .kernel_bench import Bench
from .kernel_cases import Case, every_case
from .output import progress_bar, table


@torch.inference_mode()
def run(rehearse: bool) -> dict[str, Any]:
    bench, cases = Bench.open(rehearse), every_case()
    if rehearse:  # the first size of each kernel
        cases = [case for case in cases if case is next(same for same in cases if same.kernel == case.kernel)]
    ceilings = _ceilings(bench)
    with progress_bar() as bar:
        kernels = [_measure(bench, case, ceilings) for case in bar.track(cases)]
    return bench.machine | {"ceilings": ceilings, "kernels": kernels}


def _ceilings(bench: Bench) -> dict[str, float]:
    size = 64 if bench.tiny else 8192
    source, target, square = bench.random(8, size, size), bench.random(8, size, size), bench.random(size, size)
    return {
        "copy_gb_per_s": 2 * source.nbytes / bench.time([lambda: target.copy_(source)[0, 0]])[0] / 1e9,
        "matmul_tflops": 2 * size**3 / bench.time([lambda: square @ square.T])[0] / 1e12,
    }


def _measure(bench: Bench, case: Case, ceilings: dict[str, float]) -> dict[str, Any]:
    row: dict[str, Any] = {"kernel": case.kernel, "size": case.size}
    try:
        work = case.build(bench)
        seconds, _ = bench.time(work.calls)
    except (OctavoError, torch.OutOfMemoryError) as error:
        return row | {"skipped": str(error).partition(". ")[0]}
    gb_per_s, tflops = work.nbytes / seconds / 1e9, work.flops / seconds / 1e12
    row |= {"microseconds": seconds * 1e6, "gb_per_s": gb_per_s, "tflops": tflops, "note": work.note, "peers": {}}
    row |= {"of_copy": gb_per_s / ceilings["copy_gb_per_s"], "of_matmul": tflops / ceilings["matmul_tflops"]}
    for name, build in work.peers:
        try:
            row["peers"][name] = {"microseconds": bench.time(build())[0] * 1e6}
        except Exception as error:  # a peer that cannot run here costs only its own figure
            row["peers"][name] = {"failed": str(error)[:200]}
    return row


def render(report: dict[str, Any]) -> RenderableType:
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
