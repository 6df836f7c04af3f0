"""The self-check passes on the real kernels, and catches a fault in each of its parts."""

import functools
import json
from dataclasses import replace

import pytest
import torch
import triton
from octavo.configs.errors import OctavoError
from octavo.configs.retention import Retention
from octavo.engine.device import CudaDevice, Device
from octavo.engine.self_check.parts import self_check
from octavo.engine.staging import Graph
from octavo.kernels.gpu import attention, backend, dense, matmul, pages, plan, router, rowwise, sampling
from support.replay import ReplayingDevice
from support.running import start
from support.tiny import read_tensors, tiny_checkpoint, write_checkpoint

PARTS = ["prefill", "decode", "drafts", "a shared prefix", "a replayed graph", "linear layers", "experts", "sampling"]
PARTS += ["a page's round trip"]
REAL_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}


@pytest.fixture(scope="module")
def checker(device):
    """Makes a function that checks a model as a start with default flags would."""

    @functools.cache
    def make(model, dtype="bfloat16", **settings):
        quick = {"enforce_eager": True, "self_check": False, "max_num_batched_tokens": 70}
        worker = start(model, device, backend="triton", dtype=dtype, **quick | settings).worker
        twin = ReplayingDevice() if device == "cpu" else worker.device
        defaults = worker.settings.model_copy(update={"enforce_eager": False, "host_cache_gb": None})
        return lambda **flags: self_check(
            worker.runner.model, worker.layout, twin, defaults.model_copy(update=flags), 70
        )

    return make


def assert_wide_margin(shares):
    assert 0 < max(shares.values()) < 0.5, shares


@pytest.mark.parametrize(
    ("variant", "dtype", "cache_format"),
    [
        ("llama", "bfloat16", "auto"),
        ("llama", "float16", "int8"),
        ("mha-biased", "float32", "auto"),
        ("mqa-tied", "bfloat16", "fp8"),
        ("mixed-windows", "bfloat16", "int4"),
        ("mixtral", "float16", "auto"),
        ("deepseek-v2", "bfloat16", "int8"),
    ],
)
def test_sound_kernels_pass_with_a_wide_margin(checker, tiny, device, variant, dtype, cache_format):
    if cache_format == "fp8" and device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    assert_wide_margin(checker(tiny(variant), dtype, kv_cache_dtype=cache_format)())


def test_real_latent_sizes_and_fp8_weights_pass(checker, device, tmp_path):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    model = tiny_checkpoint(tmp_path, "deepseek_v3", **REAL_LATENT, hidden_size=160, moe_intermediate_size=128)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | FP8))
    shares = checker(model, load_format="dummy")()
    assert list(shares) == PARTS
    assert_wide_margin(shares)


def change_arguments(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: original(*change(*arguments), **options))


def lose_keys(launch, is_chosen):
    """In the chosen steps, that launch of the attention kernel stops 32 keys early."""
    divide = backend.divide_step

    def divide_wrongly(rows, *shares):
        work = divide(rows, *shares)
        if is_chosen(rows):
            work[launch][:, plan.STOP] -= 32
        return work

    return lambda patch: patch.setattr(backend, "divide_step", divide_wrongly)


def replay_stale_inputs(patch):
    patch.setattr(Graph, "__call__", lambda self, arrays: self._replay())


def shift_dense_mask(patch):
    change_arguments(
        patch, dense, "attend_dense", lambda q, k, v, scale, offset, *rest: (q, k, v, scale, offset + 1, *rest)
    )


def read_the_wrong_page(patch):
    change_arguments(
        patch, pages, "read_kv", lambda cache, slot, start, end, *out: (cache, slot, start + 32, end + 32, *out)
    )


def forget_the_residual(patch):
    change_arguments(patch, rowwise, "norm", lambda x, weight, eps, residual: (x, weight, eps, None))


def spoil_one_tile_size(patch):
    def change(x, weight, tile, *rest):
        return x.roll(1, 1) if tile.tokens == 32 else x, weight, tile, *rest

    change_arguments(patch, matmul, "matmul", change)


def ignore_the_bias(patch):
    change_arguments(patch, router, "route", lambda logits, bias, *rest: (logits, None, *rest))


def change_draws(**fields):
    def change(logits, draws):
        return logits, draws._replace(**{name: torch.full_like(getattr(draws, name), x) for name, x in fields.items()})

    return lambda patch: change_arguments(patch, sampling, "sample", change)


def drop_a_byte(patch):
    def change(device, copies, *rest):
        return device, [(target[:, 4:], source[:, 4:]) for target, source in copies], *rest

    for owner in (Device, CudaDevice):
        change_arguments(patch, owner, "transfer", change)


FAULTS = {
    "a long prompt": (lose_keys("wide", lambda rows: rows.counts[0] > 400), "prefill", None),
    "expanded attention's mask": (shift_dense_mask, "prefill", None),
    "latents read back": (read_the_wrong_page, "prefill", None),
    "drafts": (lose_keys("narrow", lambda rows: rows.counts[0] == 8), "drafts", "--no-speculation"),
    "decode": (lose_keys("narrow", lambda rows: rows.bucket == (4, 1)), "decode", None),
    "groups": (lose_keys("padded_wide", lambda rows: rows.groups), "a shared prefix", "--no-prefix-attention"),
    "a graph's inputs": (replay_stale_inputs, "a replayed graph", "--enforce-eager"),
    "the residual": (forget_the_residual, "linear layers", None),
    "one tile of the experts": (spoil_one_tile_size, "experts", None),
    "routing": (ignore_the_bias, "experts", None),
    "top-p": (change_draws(top_p=1), "sampling", None),
    "noise": (change_draws(key_low=0, key_high=0), "sampling", None),
    "a copy": (drop_a_byte, "a page's round trip", "--host-cache-gb 0"),
}


@pytest.mark.parametrize(("plant", "part", "flag"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_named_with_the_versions_and_the_way_around(checker, tiny, monkeypatch, plant, part, flag):
    check = checker(tiny("deepseek-v3"))
    plant(monkeypatch)
    with pytest.raises(OctavoError) as refusal:
        check()
    message = str(refusal.value)
    assert f"wrong: {part} (" in message
    assert "Error" not in message, "the check must see a wrong result, and not a crash"
    assert all(word in message for word in (torch.__version__, triton.__version__, "--no-self-check", flag or ""))
    if flag:
        avoiding = {"speculation": False, "prefix_attention": False, "enforce_eager": True, "host_cache_gb": 0}
        assert part not in check(**{name: x for name, x in avoiding.items() if name.replace("_", "-") in flag})


def test_the_bound_of_four_bits_still_catches_wrong_pages(checker, tiny, monkeypatch):
    check = checker(tiny("llama"), kv_cache_dtype="int4")
    change_arguments(monkeypatch, pages, "write_kv", lambda q, k, v, *rest: (q, k, v.roll(1, 1), *rest))
    with pytest.raises(OctavoError, match=r"prefill \(off by .*--kv-cache-dtype auto avoids it\), decode"):
        check()


def test_a_crash_names_its_part_and_a_lack_of_memory_stops_nothing(checker, tiny, monkeypatch, caplog):
    def fail(*arguments):
        raise error

    check = checker(tiny("llama"))
    monkeypatch.setattr(sampling, "sample", fail)
    error = RuntimeError("an illegal memory access")
    with pytest.raises(OctavoError, match=r"sampling \(RuntimeError\).*--no-self-check"):
        check()
    error = torch.OutOfMemoryError()
    assert "a page's round trip" in check()
    assert "skips sampling" in caplog.text


def test_a_window_that_is_wider_than_its_sequences_is_still_checked(checker, tmp_path, monkeypatch):
    def ignore_the_window(q, q_latent, results, cache, *rest):
        return q, q_latent, results, cache._replace(shape=replace(cache.shape, retention=Retention(0, 4096))), *rest

    check = checker(tiny_checkpoint(tmp_path, "mistral", sliding_window=2048))
    change_arguments(monkeypatch, attention, "attend_items", ignore_the_window)
    with pytest.raises(OctavoError, match="wrong: prefill"):
        check()


def test_a_dead_expert_is_no_fault(checker, tiny, tmp_path):
    tensors = {name: x * (1e-12 if ".experts.1." in name else 1) for name, x in read_tensors(tiny("mixtral")).items()}
    assert_wide_margin(checker(write_checkpoint(tmp_path / "dead", tiny("mixtral"), tensors))())
