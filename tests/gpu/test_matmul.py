"""How the Triton matmul fills a GPU, and what it does not read."""

import json

import pytest
import torch
from backends.harness import TOLERANCE, Rig, assert_near
from backends.test_layers import random_matrix
from octavo.configs.routing import Routing
from octavo.kernels.gpu import matmul, router
from octavo.kernels.gpu.launches import TABLE, Gpu, Launches
from octavo.tools.tuning import _neighbours
from support import oracle

H100 = Gpu(90, 132, "sm_90")
BF16 = torch.bfloat16


@pytest.fixture
def rig(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    torch.manual_seed(0)
    with torch.inference_mode():
        yield Rig("triton", torch.device(device))


@pytest.fixture
def backend(rig):
    """With the multiprocessors of an H100, which these small matrices leave idle."""
    backend = rig.backend(BF16)
    backend.launches.gpu = backend.launches.gpu._replace(multiprocessors=H100.multiprocessors)
    return backend


@pytest.mark.parametrize("tokens", [1, 16, 64, 128, 256, 512, 8192])
@pytest.mark.parametrize("size", [(4096, 4096), (6144, 4096), (4096, 14336), (2112, 7168)], ids=str)
def test_published_projections_keep_an_h100_busy(tokens, size):
    tile = Launches(H100, BF16).linear(tokens, size)
    programs = -(-tokens // tile.tokens) * -(-size[0] // tile.channels) * tile.slices
    assert programs >= (0.75 if tile.tokens == 128 else 1) * H100.multiprocessors
    assert tile.slices == 1 or programs <= 2 * H100.multiprocessors


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("scales", [1, 13], ids=["by row", "by block"])
def test_slices_of_uneven_length_sum_to_the_product(rig, backend, gated, scales):
    matrix, values, bias = random_matrix(rig, BF16, 96, 1600, biased=True, scales=scales)
    weight = backend.pack(matrix, gated)
    for tokens in (1, 40):
        x = torch.randn(tokens, 1600).to(BF16)
        tile = backend.launches.linear(tokens, weight.size)
        assert tile.slices > 1
        for each in (tile, tile._replace(slices=3)):
            out = matmul.matmul(rig.put(x), weight, each, BF16)
            assert_near(out, oracle.linear(x, values, bias, gated), TOLERANCE[BF16])
            assert torch.equal(out, matmul.matmul(rig.put(x), weight, each, BF16))
    assert torch.equal(matmul.unpack(weight).values.float(), matrix.values.float())


@pytest.mark.parametrize("slots", [[0], [0, 1, 2] + [-1] * 77], ids=len)
def test_sliced_experts_serve_the_tokens_and_nothing_is_read_for_padding(rig, backend, slots):
    routing, real = Routing(8, 2, shared=1), sum(slot >= 0 for slot in slots)
    gate_up, exact_gate_up, _ = random_matrix(rig, BF16, 9, 2048, 1024)
    down, exact_down, _ = random_matrix(rig, BF16, 9, 1024, 1024)
    x, logits = torch.randn(len(slots), 1024).to(BF16), torch.randn(len(slots), 8)
    picks, weights = backend.route(rig.put(logits), None, routing, rig.put(torch.tensor(slots).int()))
    out = backend.experts(rig.put(x), picks, weights, backend.pack(gate_up, gated=True), backend.pack(down), 1)
    expected = oracle.experts(x[:real], picks[:real].cpu(), weights[:real].cpu(), exact_gate_up, exact_down)
    assert_near(out[:real], expected, TOLERANCE[BF16])
    if len(slots) > 1:
        tiles = router.assign(picks, 9, 16).tiles.tolist()
        assert [expert for expert, _, size in tiles if size] == picks[:real].unique().tolist()
        assert sum(size for *_, size in tiles) == real * routing.picks


def test_the_tuner_moves_warps_and_programs_together():
    tile = json.loads(TABLE.read_text())["sm_90"]["decode_4bit"]
    wider = tile | {"warps": 4, "programs": 8}
    assert tile in list(_neighbours(wider, "warps")) and wider in list(_neighbours(tile, "warps"))
