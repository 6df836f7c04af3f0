"""Tells a machine with no GPU from one whose GPU torch cannot use, and says what the latter needs."""

import ctypes
import os
from pathlib import Path

import torch

CONTROL_DEVICE = Path("/dev/nvidiactl")
OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


def gpu_is_expected() -> bool:
    """Whether the machine shows signs of an NVIDIA GPU that the user has not hidden.

    NVIDIA_VISIBLE_DEVICES=all is no sign: the image sets it, and also runs with no GPU.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or os.environ.get("NVIDIA_VISIBLE_DEVICES") == "none":
        return False
    return CONTROL_DEVICE.exists() or driver_cuda_version() is not None


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def explain_missing_cuda() -> str:
    """Why torch finds no GPU, and what to do about it."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of torch."
    major, found = int(torch.version.cuda.partition(".")[0]), driver_cuda_version()
    driver = f"NVIDIA driver {OLDEST_DRIVERS[major]} or later" if major in OLDEST_DRIVERS else "a driver for that"
    need = f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, which needs {driver}"
    if found is None:
        return (
            f"{need}, and the driver's libcuda.so.1 cannot be loaded. Install the driver, or add that file's folder "
            "to LD_LIBRARY_PATH. A container needs --gpus and the NVIDIA Container Toolkit."
        )
    if found[0] < major:
        return (
            f"{need}, and this driver supports only CUDA {found[0]}.{found[1]}. Update the driver, or install a "
            f"torch that is built for CUDA {found[0]}."
        )
    return (
        f"{need}. The driver is new enough, but offers no GPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES and the "
        "permissions of /dev/nvidia*."
    )
