"""What only the CPU backend has: portable code, a cache of compiled kernels, recordings and threads."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backends.harness import GQA, Pool, Rig, shape_of
from octavo.configs import machine
from octavo.kernels.backend import Matrix
from octavo.kernels.cpu import launch, replay

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cpu():
    with torch.inference_mode():
        yield Rig("cpu", torch.device("cpu"))


def test_the_kernels_are_right_with_no_special_instructions():
    chosen = "cpu and (bfloat16 or narrow_types or fp8_weights or noise_picks) and not triton"
    files = [ROOT / "tests/backends" / f"test_{name}.py" for name in ("attention", "four_bits", "layers", "sampling")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    done = subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_replay_repeats_kernels_and_torch_operations_on_new_values(cpu):
    backend = cpu.backend()
    weight, scale, x = backend.pack(Matrix(torch.randn(40, 40) / 6)), torch.rand(40), torch.randn(6, 40)

    def work():
        residual = x.t().reshape(6, 40)  # a copy, though torch calls it a view
        y = residual * 2
        for _ in range(4):  # reuses the memory of tensors that have died
            y = backend.linear(backend.norm(y, scale, 1e-5, residual), weight)[:, :40].add_(1)
        return backend.linear(y.sort(0).values, weight)

    again = replay.capture(work)
    for _ in range(3):
        x.normal_()
        assert torch.equal(again(), work())


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads_gives_the_same_bits(cpu, threads, monkeypatch):
    monkeypatch.setattr(launch, "_usable_cores", lambda: 64)

    def attend(count):
        before = torch.get_num_threads()
        torch.manual_seed(0)
        torch.set_num_threads(count)
        pool = Pool(cpu, GQA, [1200, 300])
        torch.set_num_threads(before)
        pool.write({0: 1199})
        return pool.step({0: 1, 1: 300})

    assert torch.equal(attend(threads), attend(2))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "450000 100000\n"}, 4),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_threads_keep_to_the_containers_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(launch, "_usable_cores", lambda: 16)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    assert launch.allowed_threads() == expected


NORM = """
import torch
from octavo.kernels.cpu import jobs, launch, layers
x, out = torch.full((1, 16), 2.0), torch.empty(16)
launch.Team(torch.float32).launch(layers.norm, 1, x.data_ptr(), 0, 0, 0, 0, 0, x.data_ptr(), out.data_ptr(), 1, 16, 0)
print(out[0].item(), jobs.compile_function(launch._work, launch.types.CPointer(launch.types.int64)).cache_hits)
"""


def test_compiled_kernels_are_cached_until_any_source_changes(tmp_path):
    for folder in ("kernels/cpu", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / "octavo" / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "octavo/__init__.py").touch()
    vectors = tmp_path / "octavo/kernels/cpu/vectors.py"

    def run(**variables):
        env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
        return subprocess.check_output([sys.executable, "-c", NORM], cwd=tmp_path, env=env, text=True).split()

    (vectors.parent / "__pycache__").touch()  # a file, so that not even root can make the folder
    assert run(HOME=os.devnull, XDG_CACHE_HOME=os.devnull) == ["2.0", "0"]
    (vectors.parent / "__pycache__").unlink()
    assert run() == ["2.0", "0"]
    assert run() == ["2.0", "1"]
    vectors.write_text(vectors.read_text().replace("F32(-0.0)", "F32(192.0)"))  # where `total` starts from
    assert run() == ["1.0", "0"]


@pytest.mark.parametrize("seed", range(12))
def test_random_steps_are_cut_into_the_right_pieces(cpu, seed):
    pick = random.Random(seed).choice
    retention = pick([{}, {}, {"recent": 530}, {"sink": 33, "recent": 70}])
    shape = shape_of(pick([1, 6, 50, 130]), 1, pick([10, 32]), **retention)
    shared = 0 if retention else pick([32, 544])
    pool = Pool(cpu, shape, [1400] * 3, shared=[([0, 2], shared)])
    pool.write({0: shared + pick([1, 500]), 1: pick([1, 511, 1000])})
    for _ in range(3):
        counts = {0: pick([1, 8]), 2: pick([1, 5]), 1: pick([1, 9, 33, 90])}
        pool.step(counts, groups=[([0, 1], shared)] if shared else ())
