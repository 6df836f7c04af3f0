import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from octavo.configs.errors import OctavoError
from octavo.configs.settings import EngineSettings
from octavo.tools import convert
from support.running import answer, assert_matches_transformers, random_tokens, requests_for, start
from support.tiny import tiny_checkpoint


def converted(model, out, save=None, kv_heads=(), texts=(), layer_steps=0, steps=0):
    settings = EngineSettings(model=str(model), device="cpu", dtype="float32")
    return convert.run(settings, convert.Conversion(out, save, kv_heads, texts, 64, layer_steps, steps))


@pytest.fixture(scope="module")
def redundant(reading, tmp_path_factory):
    """Three MHA layers. In the middle one, each odd head's keys and values follow from its neighbour's."""
    folder = tmp_path_factory.mktemp("redundant")
    tiny_checkpoint(folder, num_hidden_layers=3, num_key_value_heads=4, attention_bias=True)
    shutil.copy(f"{reading('llama')}/tokenizer.json", folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    attention, generator = model.model.layers[1].self_attn, torch.Generator().manual_seed(0)
    real, imaginary = torch.randn(2, 8, generator=generator).diag_embed()
    turn = torch.cat([torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)])
    mix = torch.randn(16, 16, generator=generator) / 4
    for projection, matrix in ((attention.k_proj, turn), (attention.v_proj, mix)):
        for tensor in projection.parameters():
            heads = tensor.view(2, 2, 16, -1)
            heads[:, 1] = matrix @ heads[:, 0]
    model.save_pretrained(folder, max_shard_size="150KB")
    return folder


def test_heads_that_are_redundant_are_found_and_merge_without_loss(redundant, tmp_path):
    report = converted(redundant, tmp_path / "new" / "out", save=0.15)
    assert (report["kv_heads"], report["saving"]) == ([4, 2, 4], pytest.approx(1 / 6))
    assert report["quality"]["kl"] < 1e-7
    config = json.loads((tmp_path / "new/out/config.json").read_text())
    assert (config["num_key_value_heads"], config["octavo_format_version"]) == ([4, 2, 4], 1)
    assert "Octavo only" in convert.render(report)[0]
    assert len({path.stat().st_mode for path in (tmp_path / "new/out").iterdir()}) == 1
    with pytest.raises(OctavoError, match="hybrid already"):
        converted(tmp_path / "new/out", tmp_path / "again", kv_heads=[1])


@pytest.mark.parametrize("variant", ["mha-biased", "qwen2", "mixtral"])
def test_a_uniform_result_is_the_same_model_in_transformers(reading, variant, tmp_path):
    report = converted(reading(variant), tmp_path / "out", kv_heads=[1], layer_steps=2, steps=2)
    assert report["loads_in_transformers"]
    requests = requests_for([random_tokens(70)])
    assert_matches_transformers(tmp_path / "out", requests, answer(start(tmp_path / "out"), requests))


def test_each_stage_of_distillation_helps_on_held_out_text(reading, tmp_path):
    fitted, by_layer, whole = (
        converted(reading("llama"), tmp_path / str(stages), kv_heads=[1, 2], layer_steps=stages[0], steps=stages[1])[
            "quality"
        ]["kl"]
        for stages in ((0, 0), (60, 0), (60, 60))
    )
    assert whole < by_layer < fitted


def test_it_never_overwrites(reading, tmp_path):
    (tmp_path / "kept.txt").write_text("mine")
    with pytest.raises(OctavoError, match="never overwrites"):
        converted(reading("llama"), tmp_path, kv_heads=[1])
    assert [path.name for path in tmp_path.iterdir()] == ["kept.txt"]


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_an_interrupted_run_leaves_nothing(reading, tmp_path, monkeypatch, number, raised):
    def save_then_stop(*arguments, save=convert.save_file):
        save(*arguments)
        os.kill(os.getpid(), number)

    monkeypatch.setattr(convert, "save_file", save_then_stop)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(raised):
        converted(reading("llama"), tmp_path / "out", kv_heads=[1])
    signal.signal(signal.SIGINT, previous)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("variant", "asked", "cause"),
    [
        ("llama", {}, "either --save or --kv-heads"),
        ("llama", {"save": 0.1, "kv_heads": [1]}, "either --save or --kv-heads"),
        ("llama", {"save": 15}, "at most 0.5"),
        ("mha-biased", {"kv_heads": [3]}, "can become 1, 2, 4"),
        ("llama", {"kv_heads": [0]}, "can become 1, 2"),
        ("llama", {"kv_heads": [1, 1, 1]}, "each of the 2 layers"),
        ("llama", {"kv_heads": [2]}, "has already"),
        ("llama", {"kv_heads": [1], "texts": [Path(__file__).parents[2] / ".dockerignore"]}, "too short"),
        ("mqa-tied", {"save": 0.1}, "one KV head already"),
        ("deepseek-lite", {"save": 0.1}, "MLA"),
    ],
)
def test_an_impossible_conversion_names_the_cause(reading, tmp_path, variant, asked, cause):
    with pytest.raises(OctavoError, match=cause):
        converted(reading(variant), tmp_path / "out", **asked)
    assert list(tmp_path.iterdir()) == []
