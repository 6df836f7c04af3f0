"""The tools' command lines. Each command imports its tool when it runs, so that `octavo` starts quickly."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from ..configs.errors import OctavoError
from ..configs.settings import EngineSettings
from .corpus import HELD_OUT
from .output import show


def _writable(path: Path | None) -> Path | None:
    if path and (path.suffix.lower() != ".svg" or not path.parent.is_dir()):
        raise BadParameter("Name an .svg file in a folder that exists.")
    return path


AsJson = Annotated[bool, Option("--json", help="Print JSON, and the tables on standard error.")]
Chart = Annotated[Path | None, Option(help="Draw the result in this SVG file.", callback=_writable)]
Texts = Annotated[
    list[Path] | None, Option("--text", help="A UTF-8 file in place of the built-in English. Repeatable.")
]
Length = Annotated[int, Option(min=64, help="Tokens in a passage of the text.")]
# analyze and convert run transformers' layers, which the engine's other flags would not reach.
Model = Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.")]
Revision = Annotated[str | None, Option(help="The hub branch, tag or commit.")]
Device = Annotated[Literal["auto", "cuda", "cpu"], Option(help="The GPU if there is one.")]
Dtype = Annotated[Literal["auto", "bfloat16", "float32"], Option(help="What to compute in.")]


def plan(
    settings: EngineSettings,
    context: Annotated[int | None, Option(min=2, help="Tokens in a request.  [default: up to 8192]")] = None,
    batch: Annotated[int, Option(min=1, max=4096, help="Requests at once.")] = 1,
    gpu: Annotated[str, Option(help="H100, H200, B200, A100-80GB, L40S, RTX-4090 and others.")] = "H100",
    gpu_gb: Annotated[float | None, Option(min=1, max=4096, help="GiB, in place of that GPU's.")] = None,
    gpu_bandwidth: Annotated[float | None, Option(min=1, help="GB/s, in place of that GPU's.")] = None,
    priority: Annotated[Literal["balanced", "latency", "accuracy"], Option(help="What matters most.")] = "balanced",
    as_json: AsJson = False,
) -> None:
    """Size a model and its cache from its config, and see what fits a GPU."""
    from . import plan as tool
    from .gpus import find_gpu

    report = tool.run(settings, find_gpu(gpu, gpu_gb, gpu_bandwidth), context, batch, priority)
    show(report, as_json, *tool.render(report))


def quality(
    settings: EngineSettings,
    texts: Texts = None,
    length: Length = 1024,
    passages: Annotated[int, Option(min=1, help="The most passages to score.")] = HELD_OUT,
    context: Annotated[int | None, Option(min=64, help="Tokens around a planted fact.  [default: up to 4096]")] = None,
    facts: Annotated[int, Option(min=0, help="Facts to plant, each at another depth.")] = 5,
    reference: Annotated[str | None, Option(help="Compare with this model, not with MODEL's exact cache.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure what the cache flags change: KL, top tokens, perplexity and the recall of planted facts."""
    from . import quality as tool

    report = tool.run(settings, reference, texts or (), length, passages, context, facts)
    show(report, as_json, tool.render(report))


def analyze(
    model: Model,
    texts: Texts = None,
    length: Length = 1024,
    passages: Annotated[int, Option(min=2, help="The most passages to read; half are for fitting.")] = 4,
    keep: Annotated[float, Option(min=0, max=1, help="The share of --length that layer budgets may keep.")] = 0.5,
    revision: Revision = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    chart: Chart = None,
    as_json: AsJson = False,
) -> None:
    """Measure each layer's attention entropy and the damage of merging its KV heads, and fit layer budgets."""
    from . import analyze as tool

    settings = EngineSettings(model=model, revision=revision, device=device, dtype=dtype)
    report = tool.run(settings, texts or (), length, passages, keep)
    show(report, as_json, *tool.render(report))
    if chart:
        tool.draw(report, chart)


def convert(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT", help="A folder that does not exist yet.")],
    save: Annotated[float | None, Option(help="The share of the cache to save, such as 0.15.")] = None,
    kv_heads: Annotated[str, Option(help="One count for all layers, or one for each, with commas between.")] = "",
    texts: Texts = None,
    length: Length = 1024,
    layer_steps: Annotated[int, Option(min=0, help="Steps that distil each merged layer alone.")] = 96,
    steps: Annotated[int, Option(min=0, help="Steps that then distil them together.")] = 48,
    revision: Revision = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Write a GQA, MQA or hybrid checkpoint with fewer KV heads, and measure it on held-out text."""
    from . import convert as tool

    try:
        counts = [int(count) for count in kv_heads.replace(",", " ").split()]
    except ValueError:
        raise OctavoError("--kv-heads takes whole numbers, such as 1 or 8,8,4,1.") from None
    settings = EngineSettings(model=model, revision=revision, device=device, dtype=dtype)
    conversion = tool.Conversion(out.expanduser(), save, counts, texts or (), length, layer_steps, steps)
    report = tool.run(settings, conversion)
    show(report, as_json, *tool.render(report))


def bench_serve(
    urls: Annotated[list[str], Argument(metavar="[NAME=]URL...", help="OpenAI-compatible servers.")],
    workload: Annotated[
        list[str] | None, Option(help="Any of single, edit, chat, prefix and long (by default, all) and turns.")
    ] = None,
    size: Annotated[Literal["cpu", "gpu"], Option(help="For two cores or for an H100.")] = "cpu",
    requests: Annotated[int | None, Option(min=1, help="Requests in a workload.")] = None,
    concurrency: Annotated[int | None, Option(min=1, help="Requests open at once.")] = None,
    input_tokens: Annotated[int | None, Option(min=1, help="A prompt's mean length, less the shared part.")] = None,
    output_tokens: Annotated[int | None, Option(min=1, help="An answer's mean length.")] = None,
    shared_tokens: Annotated[int | None, Option(min=0, help="Tokens that start every prompt.")] = None,
    turns: Annotated[int | None, Option(min=1, help="Turns in each conversation.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(min=0, max=1)] = 1.0,
    extra_body: Annotated[str, Option(help="A JSON object of further fields for every request.")] = "{}",
    model: Annotated[str | None, Option(help="By default, the first that each server lists.")] = None,
    tokenizer: Annotated[str | None, Option(help="A hub name or folder, if a server has no /tokenize.")] = None,
    api_key: Annotated[str | None, Option(envvar="OCTAVO_BENCH_KEY", help="Sent to every URL.")] = None,
    texts: Texts = None,
    seed: Annotated[int, Option(min=0, help="Picks the text, the lengths and the sampling noise.")] = 0,
    repeat: Annotated[int, Option(min=1, help="Run this many times and report the median run.")] = 1,
    timeout: Annotated[float, Option(min=0, help="Seconds that a request may take.")] = 600,
    chart: Chart = None,
    as_json: AsJson = False,
) -> None:
    """Load servers with seeded workloads, and compare their throughput and latency."""
    from . import bench_serve as tool
    from .workloads import WORKLOADS, resize

    names = [name.strip() for name in ",".join(workload or ["single,edit,chat,prefix,long"]).split(",")]
    if unknown := [name for name in names if name not in WORKLOADS[size]]:
        raise OctavoError(f"There is no workload {unknown[0]!r}. Choose from {', '.join(WORKLOADS[size])}.")
    workloads = resize(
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
    report = tool.run(tool.Benchmark(urls, workloads, fields, api_key, tokenizer, texts or (), seed, repeat, timeout))
    show(report, as_json, tool.render(report))
    if chart:
        tool.draw(report, chart)


def bench_kernels(
    tune: Annotated[bool, Option("--tune", help="Search for better tiles, and write the launch table.")] = False,
    rehearse: Annotated[bool, Option("--rehearse", help="Run tiny sizes on the CPU, and write nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time each GPU kernel against the measured copy and matmul ceilings, torch, and FlashInfer if installed."""
    if rehearse:
        os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    from . import bench_kernels, tuning

    tool = tuning if tune else bench_kernels
    report = tool.run(rehearse)
    show(report, as_json, tool.render(report))
    if tune and not rehearse:
        tuning.save(report)
