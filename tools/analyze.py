"""`octavo analyze`: where a model's attention is concentrated, and which layers can spare cache."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import RenderableType
from rich.text import Text
from torch import Tensor

from ..configs.blueprint import Blueprint
from ..configs.errors import OctavoError
from ..configs.retention import PAGE_TOKENS, Retention
from ..configs.settings import EngineSettings
from . import merging
from .charts import heat_map
from .corpus import Reader
from .dense import DenseModel, Trace
from .output import progress_bar, table

# (upper bound in nats, colour, name)
BANDS = ((3.5, "#8fd0a0", "concentrated"), (5.0, "#f3cf6b", "worth trying"), (math.inf, "#ee8f86", "leave alone"))
WINDOW_SHARES = (1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)


def head_entropy(model: DenseModel, index: int, hidden: Tensor) -> np.ndarray:
    """Each head's, in nats, averaged over the queries."""
    sums: list[Tensor] = []
    model.attention(
        index, hidden, observer=lambda scores: sums.append(torch.special.entr(scores.softmax(-1)).sum((1, 2)))
    )
    return torch.stack(sums).sum(0).cpu().numpy() / hidden.shape[1]


def window_errors(model: DenseModel, index: int, hidden: Tensor, rules: Sequence[Retention]) -> np.ndarray:
    """How far each rule moves the residual stream, squared and relative to its size, on the second half."""
    half = hidden.shape[1] // 2
    full, size = model.attention(index, hidden)[0, half:].float(), hidden[0, half:].float().square().sum(-1)
    outputs = (model.attention(index, hidden, retention=rule)[0, half:].float() for rule in rules)
    return np.array([float(((output - full).square().sum(-1) / size).mean()) for output in outputs])


def allot(errors: np.ndarray, costs: np.ndarray, total: float) -> list[int]:
    """Picks a column for each row, from the cheapest up, by the error that each further unit of cost removes."""
    rows, picks = np.arange(len(errors)), np.zeros(len(errors), int)
    while True:
        extra = costs - costs[rows, picks, None]
        affordable = (extra > 0) & (extra <= total - costs[rows, picks].sum())
        if not affordable.any():
            return picks.tolist()
        gain = np.where(affordable, (errors[rows, picks, None] - errors) / np.maximum(extra, 1), -np.inf)
        row, column = np.unravel_index(gain.argmax(), gain.shape)
        picks[row] = column


def run(settings: EngineSettings, texts: Sequence[Path], length: int, count: int, keep: float) -> dict[str, Any]:
    blueprint = Blueprint.find(settings)
    blueprint.check_length("--length", length)
    shapes, obstacle = blueprint.model.attention_shapes, merging.obstacle(blueprint.model)
    windows = sorted({max(1, int(share * length) // PAGE_TOKENS) * PAGE_TOKENS for share in WINDOW_SHARES})
    rules = list(zip(*(_rules(blueprint, [window]) for window in windows), strict=True))
    if not (least := _share(blueprint, windows[:1], length)) <= keep:
        raise OctavoError(f"At --length {length} the smallest budgets keep {least:.2f}. Raise --keep or --length.")
    _, passages = Reader(blueprint.checkpoint, texts).split(length, count)
    model, layers, errors = DenseModel(blueprint, length), [], []
    with progress_bar() as progress, torch.no_grad():
        traces = [model.trace(passage) for passage in progress.track(passages, description="Reading the text")]
        # Whatever is fitted on some passages is judged on the others.
        probes, fitting = traces[: len(traces) // 2], traces[len(traces) // 2 :]
        for index in progress.track(range(len(shapes)), description="Measuring each layer"):
            entropy = np.mean([head_entropy(model, index, trace.inputs[index]) for trace in traces], 0)
            errors.append(sum(window_errors(model, index, trace.inputs[index], rules[index]) for trace in fitting))
            layers.append(
                {
                    "entropy": float(entropy.mean()),
                    "band": next(name for bound, _, name in BANDS if entropy.mean() < bound),
                    "head_entropy": entropy.tolist(),
                    "kv_heads": shapes[index].kv_heads,
                    "merge": None if obstacle else _try_merge(model, index, fitting, probes),
                }
            )
        costs = np.array([[rule.peak_pages(length, 1) for rule in layer] for layer in rules])
        totals = np.linspace(keep * costs[:, -1].sum(), costs[:, 0].sum(), 50)
        proposals = {
            "fitted": ([windows[pick] for pick in allot(np.array(errors), costs, total)] for total in totals),
            "uniform": ([pages * PAGE_TOKENS] * len(shapes) for pages in range(length // PAGE_TOKENS, 0, -1)),
        }
        budgets = {}
        for name, descending in proposals.items():
            # Lanes do not pack perfectly, so the engine's own layout decides what fits.
            tokens = next(each for each in descending if _share(blueprint, each, length) <= keep)
            kl = model.damage(probes, retentions=_rules(blueprint, tokens))
            budgets[name] = {"tokens": tokens, "cache_share": _share(blueprint, tokens, length), "kl": kl}
    return {"model": settings.model, "length": length, "layers": layers, "no_merge": obstacle, "budgets": budgets}


def _rules(blueprint: Blueprint, budgets: list[int]) -> list[Retention]:
    return [layer.shape.retention for layer in blueprint.using(layer_budgets=budgets).layout(2).layers]


def _share(blueprint: Blueprint, budgets: list[int], length: int) -> float:
    return blueprint.using(layer_budgets=budgets).request_bytes(length, 2) / blueprint.request_bytes(length, 2)


def _try_merge(model: DenseModel, index: int, fitting: Sequence[Trace], probes: Sequence[Trace]) -> dict[str, Any]:
    kv_heads = merging.fewer_heads(model.shapes[index].kv_heads)
    merged = merging.merge(model, index, kv_heads, [trace.inputs[index] for trace in fitting])
    return {"kv_heads": kv_heads, "kl": model.damage(probes, {index: merged})}


def render(report: dict[str, Any]) -> list[RenderableType]:
    def row(index: int, layer: dict[str, Any]) -> list[str | Text]:
        heads, merge = layer["head_entropy"], layer["merge"]
        bands = np.bincount(np.searchsorted([bound for bound, _, _ in BANDS], heads, "right"), minlength=len(BANDS))
        return [
            str(index),
            Text(layer["band"], next(color for _, color, name in BANDS if name == layer["band"])),
            f"{layer['entropy']:.2f}",
            " / ".join(map(str, bands)),
            f"{layer['kv_heads']} to {merge['kv_heads']}" if merge else "-",
            f"{merge['kl']:.4f}" if merge else "-",
            f"{budgets['fitted']['tokens'][index]:,}",
        ]

    budgets = report["budgets"]
    header = ["Layer", "Band", "Entropy", "Heads\nby band", "Merge\nKV heads", "KL of\nthe merge", "Fitted\nbudget"]
    better = min(budgets.values(), key=lambda each: each["kl"])["tokens"]
    return [
        table(f"Attention over {report['length']:,} tokens", header, map(row, range(len(better)), report["layers"]), 2),
        f"The KV heads cannot be merged: {report['no_merge']}.\n"
        if report["no_merge"]
        else "Choose merges by their KL: entropy predicts it poorly. `octavo convert` does so.\n",
        table(
            f"Layer budgets, at {report['length']:,} tokens",
            ["Budgets", "Cache kept", "KL"],
            [[name, f"{each['cache_share']:.1%}", f"{each['kl']:.4f}"] for name, each in budgets.items()],
        ),
        f"--layer-budgets {','.join(map(str, better if len(set(better)) > 1 else better[:1]))}",
    ]


def draw(report: dict[str, Any], path: Path) -> None:
    (low, *_), (high, *_), _ = BANDS
    edges = f"under {low}", f"{low} to {high}", f"over {high}"
    hues = [(bound, color, f"{edge}: {name}") for (bound, color, name), edge in zip(BANDS, edges, strict=True)]
    title = f"Attention entropy in nats, over {report['length']:,} tokens"
    heat_map(path, title, [layer["head_entropy"] for layer in report["layers"]], hues)
