import pytest
import torch
from backends.harness import Rig


@pytest.fixture(params=["cpu", "triton"])
def rig(request, device):
    """One backend, on its device."""
    torch.manual_seed(0)
    with torch.inference_mode():
        yield Rig(request.param, torch.device("cpu" if request.param == "cpu" else device))
