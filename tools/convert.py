"""`octavo convert`: writes a checkpoint with fewer KV heads, and measures it on text that it was not fitted to."""

import json
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import RenderableType
from rich.progress import Progress
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..configs.blueprint import Blueprint
from ..configs.checkpoint import INDEX, SMALL_FILES, Checkpoint
from ..configs.errors import OctavoError
from ..configs.model_config import FORMAT_VERSION
from ..configs.settings import EngineSettings
from . import merging, quality
from .corpus import Reader
from .dense import DenseModel, Trace
from .distilling import distill
from .output import progress_bar

PROBES = 2  # passages that rank the merges
FITTING = 4  # passages for the closed-form fit
DAMAGED = "Perplexity rose by over 10%. Merge fewer heads, or train the result, before you serve it."
RERANKED = 3  # candidates that are measured again after each pick


@dataclass(frozen=True)
class Conversion:
    out: Path
    save: float | None
    kv_heads: Sequence[int]  # one for all layers, or one for each; empty with `save`
    texts: Sequence[Path]
    length: int
    layer_steps: int
    steps: int


def run(settings: EngineSettings, conversion: Conversion) -> dict[str, Any]:
    blueprint, out = Blueprint.find(settings), conversion.out
    if obstacle := merging.obstacle(blueprint.model):
        raise OctavoError(f"The KV heads of {settings.model} cannot be merged: {obstacle}.")
    blueprint.check_length("--length", conversion.length)
    before = [shape.kv_heads for shape in blueprint.model.attention_shapes]
    counts = _check_goal(before, conversion)
    _check_vacant(out)
    reader = Reader(blueprint.checkpoint, conversion.texts)
    held_out, fitting = reader.split(conversion.length, max(PROBES + FITTING, conversion.layer_steps, conversion.steps))
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.partial-", dir=out.parent) as scratch:
            counts, tensors = _fit(blueprint, conversion, counts, fitting)
            write(blueprint.checkpoint, counts, tensors, staged := Path(scratch) / "checkpoint")
            _check_vacant(out)
            staged.rename(out)
    except (OSError, SafetensorError) as error:
        raise OctavoError(f"Cannot write {out}: {error}") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    converted = settings.model_copy(update={"model": str(out), "revision": None})
    return {
        "out": str(out),
        "kv_heads": counts,
        "saving": 1 - sum(counts) / sum(before),
        "loads_in_transformers": len(set(counts)) == 1,
        "quality": quality.compare(settings, [converted], reader, held_out)[0],
    }


def _check_vacant(out: Path) -> None:
    if out.exists() or out.is_symlink():
        raise OctavoError(f"{out} exists, and convert never overwrites. Name a new folder.")


def _check_goal(before: list[int], conversion: Conversion) -> list[int] | None:
    """Each layer's KV heads, unless they are still to be chosen."""
    if (conversion.save is None) == (not conversion.kv_heads):
        raise OctavoError("Give either --save or --kv-heads.")
    if conversion.save is not None:
        if not 0 < conversion.save <= (most := 1 - len(before) / sum(before)):
            raise OctavoError(
                f"--save must be over 0 and at most {int(most * 1e4) / 1e4}, which leaves one KV head a layer."
            )
        return None
    counts = list(conversion.kv_heads) * (len(before) if len(conversion.kv_heads) == 1 else 1)
    if len(counts) != len(before):
        raise OctavoError(
            f"--kv-heads needs one count, or one for each of the {len(before)} layers, not {len(counts)}."
        )
    for count, own in zip(counts, before, strict=True):
        if count not in (divisors := [each for each in range(1, own + 1) if own % each == 0]):
            raise OctavoError(f"{own} KV heads cannot become {count}. They can become {', '.join(map(str, divisors))}.")
    if counts == before:
        raise OctavoError("--kv-heads gives the counts that the model has already.")
    return counts


def _fit(
    blueprint: Blueprint, conversion: Conversion, counts: list[int] | None, passages: Sequence[list[int]]
) -> tuple[list[int], dict[str, torch.Tensor]]:
    """The KV heads of each layer, and the tensors that change."""
    model = DenseModel(blueprint, conversion.length)
    with progress_bar() as progress, torch.no_grad():
        traces = [
            model.trace(each) for each in progress.track(passages[: FITTING + PROBES], description="Reading the text")
        ]
        if counts is None:
            probes = min(PROBES, len(traces) // 2)
            counts = choose(model, conversion.save or 0, traces[probes:], traces[:probes], progress)
        changed = [index for index, shape in enumerate(model.shapes) if counts[index] != shape.kv_heads]
        merged = {
            index: merging.merge(model, index, counts[index], [trace.inputs[index] for trace in traces])
            for index in progress.track(changed, description="Merging")
        }
        del traces
        distill(model, merged, passages, conversion.layer_steps, conversion.steps, progress)
    tensors = {
        f"model.layers.{index}.self_attn.{name}": tensor.cpu()
        for index, attention in merged.items()
        for name, tensor in attention.state_dict().items()
    }
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise OctavoError("The fit gave weights that are not finite. Try --dtype float32.")
    return counts, tensors


def choose(
    model: DenseModel, save: float, fitting: Sequence[Trace], probes: Sequence[Trace], progress: Progress
) -> list[int]:
    """Merges one layer a notch at a time, each time where a head saved adds the least KL."""
    counts = [shape.kv_heads for shape in model.shapes]
    goal, picked, damage = (1 - save) * sum(counts) + 1e-9, dict[int, Any](), 0.0

    def attempt(index: int) -> tuple[Any, float]:
        kv_heads = merging.fewer_heads(counts[index])
        merged = merging.merge(model, index, kv_heads, [trace.inputs[index] for trace in fitting])
        total = model.damage(probes, picked | {index: merged})
        prices[index] = (total - damage) / (counts[index] - kv_heads)
        return merged, total

    prices: dict[int, float] = {}
    for index in progress.track(range(len(counts)), description="Trying each layer"):
        attempt(index)
    task = progress.add_task("Choosing", total=sum(counts) - goal)
    while sum(counts) > goal:
        # Merges interact, so the best few are measured again on top of those picked.
        attempts = {index: attempt(index) for index in sorted(prices, key=prices.__getitem__)[:RERANKED]}
        best = min(attempts, key=prices.__getitem__)
        picked[best], damage = attempts[best]
        progress.advance(task, counts[best] - merging.fewer_heads(counts[best]))
        counts[best] = merging.fewer_heads(counts[best])
        del prices[best]
        if counts[best] > 1:
            attempt(best)
    return counts


def write(source: Checkpoint, counts: Sequence[int], changed: Mapping[str, torch.Tensor], folder: Path) -> None:
    """The source's files, with the changed tensors in their places and number formats."""
    folder.mkdir()
    for name in SMALL_FILES:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)
    total = 0
    for path in source.weight_files():
        tensors = load_file(path)
        tensors |= {
            name: changed[name].to(tensors[name].dtype).contiguous() for name in tensors.keys() & changed.keys()
        }
        save_file(tensors, folder / path.name, {"format": "pt"})
        shutil.copymode(folder / "config.json", folder / path.name)  # safetensors makes a private file
        total += sum(tensor.nbytes for tensor in tensors.values())
    if index := source.read_json(INDEX):
        (folder / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": total}}, indent=2))
    hybrid = {"num_key_value_heads": list(counts), "octavo_format_version": FORMAT_VERSION}
    keys = hybrid if len(set(counts)) > 1 else {"num_key_value_heads": counts[0]}
    (folder / "config.json").write_text(json.dumps(source.read_json("config.json") | keys, indent=2))


def render(report: dict[str, Any]) -> list[RenderableType]:
    loads = "Octavo and transformers" if report["loads_in_transformers"] else "Octavo only"
    return [
        f"Wrote {report['out']}, which loads in {loads}. Its cache is {report['saving']:.1%} smaller.",
        f"KV heads by layer: {','.join(map(str, report['kv_heads']))}\n",
        quality.render(report["quality"]),
        *[DAMAGED] * (report["quality"]["perplexity_change"] > 0.1),
    ]
