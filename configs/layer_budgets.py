"""`--layer-budgets`: bands of layers keep only their first tokens and a recent window."""

import math
from dataclasses import replace

from .errors import OctavoError
from .layout import AttentionShape
from .retention import UNBOUNDED, Retention
from .settings import EngineSettings

SINK_TOKENS = 4  # attention that has nowhere to go lands on these; without them, perplexity doubles


def apply_layer_budgets(settings: EngineSettings, shapes: list[AttentionShape]) -> list[AttentionShape]:
    if not (budgets := band_tokens(settings)):
        return shapes
    if len(budgets) > len(shapes):
        raise OctavoError(f"--layer-budgets has {len(budgets)} bands, and the model {len(shapes)} layers.")

    def limited(rule: Retention, budget: int) -> Retention:
        # A layer with a window of its own was trained without sinks.
        return Retention(SINK_TOKENS, budget - SINK_TOKENS) if rule.is_full else Retention(0, min(rule.recent, budget))

    return [
        replace(shape, retention=limited(shape.retention, budgets[layer * len(budgets) // len(shapes)]))
        for layer, shape in enumerate(shapes)
    ]


def band_tokens(settings: EngineSettings) -> list[int]:
    budgets, total = settings.layer_budgets, settings.layer_budget_total
    if total is not None:
        if not math.isclose(sum(budgets), 1, abs_tol=0.02):
            raise OctavoError(
                f"--layer-budget-total needs --layer-budgets in shares that sum to 1, not to {sum(budgets):g}."
            )
        budgets = [round(total * share / sum(budgets)) for share in budgets]
    elif any(budget % 1 for budget in budgets):
        raise OctavoError("--layer-budgets takes whole tokens, or shares together with --layer-budget-total.")
    if impossible := [budget for budget in budgets if not SINK_TOKENS < budget < UNBOUNDED]:
        raise OctavoError(
            f"--layer-budgets gives a band a budget of {impossible[0]:g}. Each needs its {SINK_TOKENS} sink tokens "
            f"and a recent one, and takes fewer than {UNBOUNDED}."
        )
    return [int(budget) for budget in budgets]
