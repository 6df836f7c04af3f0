"""The tools' command lines. Each command imports its tool when it runs, so that `octavo` starts quickly."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from ..configs.errors import OctavoError


def _writable(path: Path | None) -> Path | None:
    if path and (path.suffix.lower() != ".svg" or not path.parent.is_dir()):
        raise BadParameter("Name an .svg file in a folder that exists.")
    return path


AsJson = Annotated[bool, Option("--json", help="Print JSON, and the tables on standard error.")]
Chart = Annotated[Path | None, Option(help="Draw the result in this SVG file.", callback=_writable)]
Texts = Annotated[
    list[Path] | None, Option("--text", help="A UTF-8 file in place of the built-in English. Repeatable.")
]


def bench_serve(
    urls: Annotated[list[str], Argument(metavar="[NAME=]URL...", help="OpenAI-compatible servers.")],
    workload: Annotated[
        str, Option(help="Any of single, edit, chat, prefix, long and turns, with commas between.")
    ] = "single,edit,chat,prefix,long",
    size: Annotated[Literal["cpu", "gpu"], Option(help="For two cores or for an H100.")] = "cpu",
    requests: Annotated[int | None, Option(min=1, help="Requests in a workload.")] = None,
    concurrency: Annotated[int | None, Option(min=1, help="Requests open at once.")] = None,
    input_tokens: Annotated[
        int | None, Option(min=1, help="A prompt's mean length, less the shared part.")
    ] = None,
    output_tokens: Annotated[int | None, Option(min=1, help="An answer's mean length.")] = None,
    shared_tokens: Annotated[int | None, Option(min=0, help="Tokens that start every prompt.")] = None,
    turns: Annotated[int | None, Option(min=1, help="Turns in each conversation.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(min=0, max=1)] = 1.0,
    extra_body: Annotated[str, Option(help="A JSON object of further fields for every request.")] = "{}",
    model: Annotated[str | None, Option(help="By default, the first that each server lists.")] = None,
    tokenizer: Annotated[
        str | None, Option(help="A hub name or folder, if a server has no /tokenize.")
    ] = None,
    api_key: Annotated[str | None, Option(envvar="OCTAVO_API_KEY", help="Sent to every URL.")] = None,
    texts: Texts = None,
    seed: Annotated[int, Option(min=0, help="Picks the text, the lengths and the sampling noise.")] = 0,
    repeat: Annotated[int, Option(min=1, help="Run this many times and report the median run.")] = 1,
    timeout: Annotated[float, Option(min=0, help="Seconds that a request may take.")] = 600,
    chart: Chart = None,
    as_json: AsJson = False,
) -> None:
    """Load servers with seeded workloads, and compare their throughput and latency."""
    from . import bench_serve as tool
    from .output import show
    from .workloads import WORKLOADS

    names = [name.strip() for name in workload.split(",")]
    if unknown := [name for name in names if name not in WORKLOADS[size]]:
        raise OctavoError(f"There is no workload {unknown[0]!r}. Choose from {', '.join(WORKLOADS[size])}.")
    workloads = tool.resize(
        {name: WORKLOADS[size][name] for name in names},
        requests=requests,
        concurrency=concurrency,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        shared_tokens=shared_tokens,
        turns=turns,
    )
    # Servers differ in which filters are on by default, so all are stated.
    fields = {"temperature": temperature, "top_p": top_p, "top_k": 0, "min_p": 0.0}
    try:
        fields |= {**json.loads(extra_body), **({"model": model} if model else {})}
    except (ValueError, TypeError):
        raise OctavoError("""--extra-body must be a JSON object, such as '{"top_k": 40}'.""") from None
    report = tool.run(
        tool.Benchmark(urls, workloads, fields, api_key, tokenizer, texts or (), seed, repeat, timeout)
    )
    show(report, as_json, tool.render(report))
    if chart:
        tool.draw(report, chart)
