import functools
import json
import re
from importlib.metadata import requires, version

import pytest
import torch
import triton
from cuda.harness import CONFIGS, TESTS, StandIn

collect_ignore = ["test_image.py"]  # `make test-image` names it


@pytest.fixture(scope="session", autouse=True)
def shipped_stack():
    """On any other torch or Triton these tests would say nothing of what ships, so they fail."""
    pinned = re.search(r"^torch==(.+)$", (TESTS.parent / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert torch.version.cuda and version("torch") == pinned, f"torch is {torch.__version__}. Use `make test-cuda`."
    assert any(each.startswith(f"triton=={triton.__version__};") for each in requires("torch")), triton.__version__
    matrix = re.search(r"^TRITON \?= (.+)$", (TESTS.parent / "Makefile").read_text(), re.MULTILINE)[1]
    assert triton.__version__ in matrix.split(), "`make compile-matrix` must cover the Triton that ships."


@pytest.fixture
def stand_in(tmp_path):
    """Makes this test's machine, from the keywords of `StandIn`."""
    return functools.partial(StandIn, tmp_path)


@pytest.fixture
def two_layers(tmp_path):
    """The folder of a published model, cut to two layers. DeepSeek keeps one dense and one with experts."""

    def folder(name):
        config = json.loads((CONFIGS / name / "config.json").read_text())
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
        return tmp_path / name

    return folder
