import itertools
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from octavo.configs.checkpoint import Checkpoint
from octavo.configs.errors import OctavoError
from octavo.configs.settings import EngineSettings
from octavo.tools import analyze, quality
from octavo.tools.corpus import Reader
from support.running import reference
from torch.utils._python_dispatch import TorchDispatchMode


def settings_for(model, **changes):
    return EngineSettings(model=model, device="cpu", dtype="float32", **changes)


@pytest.mark.parametrize("variant", ["llama", "mixed-windows", "deepseek-lite", "qwen3"])
def test_entropy_is_that_of_transformers_attention_maps(reading, variant, tmp_path):
    model = reading(variant)
    report = analyze.run(settings_for(model), (), 320, 2, keep=0.9)
    with torch.no_grad():
        maps = reference(model)(
            torch.tensor(Reader(Checkpoint.find(model)).split(320, 2)[1]), output_attentions=True
        ).attentions
    expected = torch.special.entr(torch.stack(maps)).sum(-1).mean((1, 3))
    np.testing.assert_allclose([layer["head_entropy"] for layer in report["layers"]], expected, atol=1e-4)
    bands = ["concentrated" if mean < 3.5 else "worth trying" for mean in expected.mean(1)]
    assert [layer["band"] for layer in report["layers"]] == bands
    assert (report["layers"][0]["merge"] is None) == (variant in ("deepseek-lite", "qwen3"))
    assert analyze.render(report)[-1].startswith("--layer-budgets ")
    analyze.draw(report, tmp_path / "map.svg")
    assert f"{expected[1, 2]:.1f}" in ElementTree.parse(tmp_path / "map.svg").getroot().itertext()


@pytest.mark.parametrize("variant", ["mixed-windows", "deepseek-lite"])
def test_bfloat16_gives_nearly_the_same_entropy(reading, variant):
    exact, rounded = (
        analyze.run(EngineSettings(model=reading(variant), dtype=dtype), (), 320, 2, keep=0.9)["layers"]
        for dtype in ("float32", "bfloat16")
    )
    assert [each["entropy"] for each in rounded] == pytest.approx([each["entropy"] for each in exact], abs=0.05)


def test_the_fitted_budgets_cost_in_the_engine_what_analyze_says(reading):
    model = reading("llama")
    budgets = analyze.run(settings_for(model), (), 512, 2, keep=0.5)["budgets"].values()
    reader = Reader(Checkpoint.find(model))
    candidates = [settings_for(model, layer_budgets=each["tokens"]) for each in budgets]
    reports = quality.compare(settings_for(model), candidates, reader, reader.split(512, 2)[1][:1])
    for each, served in zip(budgets, reports, strict=True):
        assert served["kl"] == pytest.approx(each["kl"], rel=0.02)
        assert served["candidate"]["cache_bytes"] / served["reference"]["cache_bytes"] == each["cache_share"] <= 0.5


def test_allotment_is_optimal_where_returns_diminish():
    errors = np.random.default_rng(0).random((4, 1)) * 0.5 ** np.arange(4)
    costs, rows = np.tile(np.arange(1, 5), (4, 1)), np.arange(4)
    for total in range(4, 17):
        allowed = [picks for picks in itertools.product(range(4), repeat=4) if costs[rows, picks].sum() <= total]
        assert tuple(analyze.allot(errors, costs, total)) == min(allowed, key=lambda picks: errors[rows, picks].sum())


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("variant", ["llama", "deepseek-lite"])
def test_memory_grows_in_line_with_the_length(reading, variant):
    sizes = []
    for length in (512, 1024):
        with LargestTensor() as largest:
            analyze.run(settings_for(reading(variant)), (), length, 2, keep=0.5)
        sizes.append(largest.size)
    assert sizes[1] <= 2 * sizes[0]


@pytest.mark.parametrize(("length", "keep", "cause"), [(256, 0.1, "Raise --keep"), (5000, 0.5, "over the model's")])
def test_impossible_requests_name_the_cause(reading, length, keep, cause):
    with pytest.raises(OctavoError, match=cause):
        analyze.run(settings_for(reading("llama")), (), length, 2, keep)
