import shutil

import numpy as np
import pytest
from octavo.configs.checkpoint import Checkpoint
from octavo.configs.errors import OctavoError
from octavo.configs.settings import EngineSettings
from octavo.tools import quality
from octavo.tools.corpus import BUILT_IN, Reader
from support.running import reference_logprobs
from support.tiny import tiny_checkpoint
from tokenizers import Tokenizer, processors


def measured(model, reference=None, texts=(), length=200, passages=2, context=300, facts=0, **settings):
    settings = EngineSettings(model=model, dtype="float32", **settings)
    return quality.run(settings, reference, texts, length, passages, context, facts)


def test_the_figures_are_those_of_transformers(reading, tmp_path):
    original, other = reading("llama"), tiny_checkpoint(tmp_path, rope_theta=450.0)
    shutil.copy(f"{original}/tokenizer.json", other)
    report = measured(other, reference=original, max_num_batched_tokens=48)

    passages = np.array(Reader(Checkpoint.find(original)).passages(200, 2))
    wanted, got = (
        np.stack([reference_logprobs(model, each.tolist())[99:-1] for each in passages]) for model in (original, other)
    )
    assert report["kl_by_passage"] == pytest.approx((np.exp(wanted) * (wanted - got)).sum(2).mean(1), rel=1e-3)
    assert report["same_top_token"] == pytest.approx((wanted.argmax(2) == got.argmax(2)).mean())
    for side, logprobs in (("reference", wanted), ("candidate", got)):
        expected = np.exp(-np.take_along_axis(logprobs, passages[:, 100:, None], 2).mean())
        assert report[side]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert quality.render(report).row_count == 5


def test_the_exact_cache_costs_nothing_and_a_lossy_one_is_really_read(reading):
    exact, int8, narrow = (
        measured(reading("llama"), **settings) for settings in ({}, {"kv_cache_dtype": "int8"}, {"layer_budgets": [16]})
    )
    assert exact["kl"] < 1e-9 < int8["kl"] < 0.001 < narrow["kl"]
    assert int8["candidate"]["cache_bytes"] < int8["reference"]["cache_bytes"] == exact["candidate"]["cache_bytes"]


def test_int8_meets_its_bar_on_real_weights(smol):
    report = measured(smol, length=512, passages=1, kv_cache_dtype="int8")
    assert 0 < report["kl"] <= 0.0005


def test_a_fact_outside_the_budget_is_lost_and_one_inside_is_found(smol):
    report = measured(smol, length=64, passages=1, context=320, facts=2, layer_budgets=[160])
    assert report["reference"]["retrieved"] == [True, True]
    assert report["candidate"]["retrieved"] == [False, True]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Too short.", "too short to judge by"),
        ("é".encode("cp1252") * 999, "not UTF-8"),
        ("a".encode("utf-16-le") * 999, "not UTF-8"),
        (None, "Cannot read"),
    ],
    ids=["short", "cp1252", "utf-16", "missing"],
)
def test_an_unusable_text_is_named(reading, tmp_path, content, cause):
    if content:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(OctavoError, match=cause):
        measured(reading("llama"), texts=[tmp_path / "text.txt"])


def test_a_text_saved_on_windows_reads_the_same(reading, tmp_path):
    (tmp_path / "windows.txt").write_text(BUILT_IN[0].read_text(), encoding="utf-8-sig", newline="\r\n")
    clean, saved = (
        Reader(Checkpoint.find(reading("llama")), [path]) for path in (BUILT_IN[0], tmp_path / "windows.txt")
    )
    assert saved.passages(500, 9) == clean.passages(500, 9)


def test_passages_start_with_bos_and_a_repeated_file_adds_none(reading, tmp_path):
    folder = shutil.copytree(reading("llama"), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (text := tmp_path / "text.txt").write_text("abcdefg")
    assert Reader(Checkpoint.find(str(folder)), [text, text]).passages(4, 9) == [[1, *b"abc"], [1, *b"def"]]


def test_int8_mla_strays_little_on_a_random_model(reading, tmp_path):
    published = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    dense = {"num_hidden_layers": 4, "first_k_dense_replace": 4, "hidden_size": 256}
    model = tiny_checkpoint(tmp_path, "deepseek_v2", **published, **dense)
    shutil.copy(f"{reading('llama')}/tokenizer.json", model)
    exact, reader = EngineSettings(model=model, dtype="float32"), Reader(Checkpoint.find(model))
    changes = [{"kv_cache_dtype": "int8"}, {"kv_cache_dtype": "fp8"}, {"dtype": "bfloat16"}]
    reports = quality.compare(
        exact, [exact.model_copy(update=each) for each in changes], reader, reader.passages(512, 2)
    )
    # A random model magnifies any rounding, so bf16's is the yardstick.
    int8, fp8, bf16 = (report["kl"] for report in reports)
    print(f"KL: int8 {int8:.2g}, fp8 {fp8:.2g}, bf16 {bf16:.2g}")
    assert 0 < int8 < min(fp8 / 4, 3 * bf16)
