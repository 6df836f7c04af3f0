"""The table and chart of memory against quality in docs/kv-cache.md.

octavo convert HuggingFaceTB/SmolLM2-135M-Instruct hybrid --save 0.15
octavo analyze HuggingFaceTB/SmolLM2-135M-Instruct --json > analysis.json
python benchmarks/cache_quality.py hybrid analysis.json docs/images/kv-cache.svg
"""

import json
import math
import sys
from pathlib import Path

from octavo.configs.blueprint import Blueprint
from octavo.configs.settings import EngineSettings
from octavo.tools import quality
from octavo.tools.charts import COLORS, Canvas
from octavo.tools.corpus import Reader

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, PASSAGES, FACTS = 1024, 8, 5


def main(hybrid: str, analysis: str, chart: str) -> None:
    budgets = {name: each["tokens"] for name, each in json.loads(Path(analysis).read_text())["budgets"].items()}
    options = {
        "int8": {"kv_cache_dtype": "int8"},
        "fp8": {"kv_cache_dtype": "fp8"},
        "int4": {"kv_cache_dtype": "int4"},
        "budgets, fitted": {"layer_budgets": budgets["fitted"]},
        "budgets, uniform": {"layer_budgets": budgets["uniform"]},
        "budgets, 0.1,0.3,0.6": {"layer_budgets": [0.1, 0.3, 0.6], "layer_budget_total": 3 * budgets["uniform"][0]},
        "fitted budgets + int8": {"layer_budgets": budgets["fitted"], "kv_cache_dtype": "int8"},
        "hybrid heads": {"model": hybrid},
    }
    exact = Blueprint.find(EngineSettings(model=MODEL, dtype="float32"))
    candidates = [exact.using(**changes).settings for changes in options.values()]
    reader = Reader(exact.checkpoint)
    passages = reader.passages(LENGTH, PASSAGES)  # which `analyze` and `convert` never fit to
    reports = quality.compare(exact.settings, candidates, reader, passages, quality.plant_facts(reader, LENGTH, FACTS))

    print("| Option | Memory | KL | Worst passage | Same top token | Perplexity | Facts found |\n" + "|---" * 7 + "|")
    before, points = reports[0]["reference"], {}
    print(f"| exact | 100% | 0 | 0 | 100% | {before['perplexity']:.2f} | {sum(before['retrieved'])} of {FACTS} |")
    for name, settings, report in zip(options, candidates, reports, strict=True):
        share = Blueprint.find(settings).request_bytes(LENGTH, 2) / exact.request_bytes(LENGTH, 2)
        points[name] = share, report["kl"]
        print(
            f"| {name} | {share:.0%} | {report['kl']:.2g} | {max(report['kl_by_passage']):.2g} "
            f"| {report['same_top_token']:.1%} | {report['perplexity_change']:+.1%} "
            f"| {sum(report['candidate']['retrieved'])} of {FACTS} |"
        )
    draw(points, Path(chart))


def draw(points: dict[str, tuple[float, float]], path: Path) -> None:
    def place(share: float, kl: float) -> tuple[float, float]:
        return 80 + 600 * share, 60 - 90 * math.log10(kl / 0.3)

    canvas = Canvas(740, "Cache memory against KL: lower and further left is better")
    bottom = place(0, 0.00005)[1]
    for kl in (0.1, 0.01, 0.001, 0.0001):
        canvas.box(*place(0, kl), 600, 1, "#dfe3e8")
        canvas.text(72, place(0, kl)[1] + 4, f"{kl:g}", "end")
    for share in (0, 0.25, 0.5, 0.75, 1):
        canvas.box(place(share, 1)[0], 60, 1, bottom - 60, "#dfe3e8")
        canvas.text(place(share, 1)[0], bottom + 18, f"{share:.0%}", "middle")
    canvas.text(72, 62, "KL", "end", weight="bold")
    canvas.text(380, bottom + 40, f"Memory of a {LENGTH:,}-token request, against bf16", "middle", weight="bold")
    for name, point in points.items():
        x, y = place(*point)
        canvas.box(x - 5, y - 5, 10, 10, COLORS[1 if "budgets" in name else 2 if "heads" in name else 0], 5)
        leftward = "+" in name
        canvas.text(x + (-9 if leftward else 9), y + 4, name, "end" if leftward else "start", 12)
    canvas.save(path, bottom + 56)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
