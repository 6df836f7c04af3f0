import functools
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    from support import interpreter

    interpreter.install()

if "PYTEST_XDIST_WORKER" in os.environ:
    # Spinning threads of workers that share their cores slow each other a hundredfold.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

collect_ignore = ["cuda"]  # they need the CUDA build of torch, so `make test-cuda` names them


def pytest_addoption(parser):
    parser.addoption("--offline", action="store_true", help="skip the tests that need the hub")


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def smol(request):
    if request.config.getoption("--offline"):
        pytest.skip("needs the hub")
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of one of `support.tiny.VARIANTS`, made on first use."""
    from support.tiny import VARIANTS, tiny_checkpoint

    @functools.cache
    def folder(variant):
        family, overrides = VARIANTS[variant]
        return tiny_checkpoint(tmp_path_factory.mktemp(variant), family, **overrides)

    return folder
