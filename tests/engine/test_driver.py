"""A GPU that torch cannot use stops the start. tests/cuda/ has the same over a driver that really loads."""

import pytest
import torch
from octavo.configs.errors import OctavoError
from octavo.engine import driver
from octavo.engine.device import open_device


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(control_device=False, driver_version=None, torch_cuda="13.0", **variables):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(driver, "CONTROL_DEVICE", tmp_path if control_device else tmp_path / "absent")
        monkeypatch.setattr(driver, "driver_cuda_version", lambda: driver_version)
        for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_up


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"driver_version": (12, 8)}, "driver 580 or later.*only CUDA 12.8"),
        ({"driver_version": (11, 8), "torch_cuda": "12.6"}, "driver 525 or later"),
        ({"control_device": True}, "driver 580 or later.*libcuda.so.1.*LD_LIBRARY_PATH"),
        ({"control_device": True, "torch_cuda": None}, "built without CUDA"),
        ({"driver_version": (13, 0), "CUDA_VISIBLE_DEVICES": "7"}, "offers no GPU.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_signs_of_a_gpu_forbid_the_cpu_unless_it_is_asked_for(machine, facts, message):
    machine(**facts)
    for choice in ("auto", "cuda"):
        with pytest.raises(OctavoError, match=f"{message}.*--device cpu"):
            open_device(choice)
    assert open_device("cpu").name == "cpu"


@pytest.mark.parametrize(
    "facts",
    [
        {},
        {"NVIDIA_VISIBLE_DEVICES": "all"},  # the image with no --gpus
        {"driver_version": (13, 0), "NVIDIA_VISIBLE_DEVICES": "none"},
        {"driver_version": (13, 0), "control_device": True, "CUDA_VISIBLE_DEVICES": ""},
        {"driver_version": (13, 0), "control_device": True, "CUDA_VISIBLE_DEVICES": "-1"},
    ],
)
def test_with_no_gpu_or_a_hidden_one_the_cpu_serves(machine, facts):
    machine(**facts)
    assert open_device("auto").name == "cpu"
