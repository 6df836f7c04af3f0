import pytest
import torch
from backends.harness import TOLERANCE, assert_near
from octavo.configs.routing import Routing
from octavo.kernels.backend import Matrix
from support import oracle

each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
ROUTINGS = {
    "mixtral": Routing(8, 2, renormalize=True),
    "v2-lite": Routing(64, 6),
    "v2": Routing(160, 6, groups=8, top_groups=3, scale=16.0),
    "v3": Routing(256, 8, "sigmoid", groups=8, top_groups=4, group_best=2, renormalize=True, scale=2.5),
    "odd": Routing(15, 5, "sigmoid", groups=5, top_groups=2, group_best=2),
    "shared": Routing(64, 6, renormalize=True, scale=2.5, shared=2),
}


def random_matrix(rig, dtype, *shape, biased=False, scales=0):
    """A Matrix on the device, and its exact values and bias. With `scales` a row it is fp8."""
    values = (torch.randn(shape) * shape[-1] ** -0.5).to(dtype)
    bias = torch.randn(shape[-2]).to(dtype) if biased else None
    if not scales:
        return Matrix(rig.put(values), rig.put(bias)), values, bias
    values = torch.randn(shape).to(torch.float8_e4m3fn)
    multipliers = (0.5 + torch.rand(*shape[:-1], scales)) * shape[-1] ** -0.5
    return Matrix(*map(rig.put, (values, bias, multipliers))), oracle.dequantize(values, multipliers), bias


@each_dtype
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize(("inputs", "outputs", "biased"), [(64, 128, False), (75, 38, True), (272, 200, True)])
def test_linear(rig, dtype, gated, inputs, outputs, biased):
    backend = rig.backend(dtype)
    matrix, values, bias = random_matrix(rig, dtype, outputs, inputs, biased=biased)
    weight = backend.pack(matrix, gated)
    for tokens in [1, 5, 70] if rig.interpreted else [*range(1, 27), 70, 515]:
        x = torch.randn(tokens, inputs).to(dtype)
        out = backend.linear(rig.strided(x), weight)
        assert out.dtype == dtype
        assert_near(out, oracle.linear(x, values, bias, gated), TOLERANCE[dtype])


@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize("scales", [1, 3], ids=["by row", "by block"])
def test_fp8_weights(rig, gated, scales):
    backend = rig.backend(torch.bfloat16)
    matrix, values, bias = random_matrix(rig, torch.bfloat16, 96, 320, biased=True, scales=scales)
    weight = backend.pack(matrix, gated)
    for tokens in (1, 40):
        x = torch.randn(tokens, 320).bfloat16()
        assert_near(backend.linear(rig.put(x), weight), oracle.linear(x, values, bias, gated), 2e-2)


@each_dtype
def test_each_head_has_its_own_matrix(rig, dtype):
    backend, values = rig.backend(dtype), (torch.randn(3, 24, 40) / 5).to(dtype)
    weight = backend.pack(Matrix(rig.put(values).mT))
    for tokens in (1, 400):
        x = torch.randn(tokens, 3, 24).to(dtype)
        out = backend.linear(rig.strided(x), weight)
        assert out.is_contiguous()
        assert_near(out, torch.einsum("thi,hio->tho", x.double(), values.double()), TOLERANCE[dtype])


@each_dtype
def test_one_matrix_embeds_and_gives_unrounded_logits(rig, dtype):
    backend = rig.backend(dtype)
    matrix, values, _ = random_matrix(rig, dtype, 301, 50)
    table = backend.pack(matrix)
    tokens = torch.tensor([300, 0, 17, 17, 64], dtype=torch.int32)
    x = backend.embed(rig.put(tokens), table)
    assert torch.equal(x.cpu(), values[tokens])
    logits = backend.logits(x, table)
    assert logits.dtype == torch.float32
    assert_near(logits, oracle.linear(values[tokens], values), TOLERANCE[torch.float32])


@each_dtype
@pytest.mark.parametrize("shape", [(1, 576), (37, 50), (5, 3, 24)], ids=str)
def test_norm(rig, dtype, shape):
    backend = rig.backend(dtype)
    # Large enough that squares overflow fp16.
    x, residual, weight = (torch.randn(size).to(dtype) * 300 for size in (shape, shape, shape[-1:]))
    x[0, ..., 1:] = 0
    out = backend.norm(rig.strided(x), rig.put(weight), 1e-5)
    assert out.dtype == dtype
    assert_near(out, oracle.norm(x, weight, 1e-5), TOLERANCE[dtype])
    total = rig.put(residual)
    out = backend.norm(rig.strided(x), rig.put(weight), 1e-5, total)
    assert torch.equal(total.cpu(), x + residual)
    assert_near(out, oracle.norm(x + residual, weight, 1e-5), TOLERANCE[dtype])


def test_norm_adds_its_epsilon(rig):
    x, weight = torch.tensor([[0.0] * 8, [1e-3] * 8]), torch.ones(8)
    assert_near(rig.backend().norm(rig.put(x), rig.put(weight), 1e-5), oracle.norm(x, weight, 1e-5), 1e-5)


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routing(rig, routing):
    logits = torch.randn(9, routing.experts) * 2
    # Below zero, so that a closed group masked with 0 would win.
    bias = torch.randn(routing.experts) * 0.3 - 2 if routing.scoring == "sigmoid" else None
    picks, weights = rig.backend().route(rig.strided(logits), rig.put(bias), routing, rig.put(torch.arange(9).int()))
    assert (picks.dtype, weights.dtype) == (torch.int32, torch.float32)
    for row, picked, weighted in zip(logits, picks.tolist(), weights.tolist(), strict=True):
        expected = oracle.route(row, bias, routing)
        assert dict(zip(picked, weighted, strict=True)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routing_picks_real_experts_whatever_the_logits(rig, routing):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf, 0])[:, None].repeat(1, routing.experts)
    picks, _ = rig.backend().route(rig.put(logits), None, routing, rig.put(torch.arange(4).int()))
    assert ((picks >= 0) & (picks < routing.experts + routing.shared)).all()
    assert len(set(picks[3].tolist())) == routing.picks


@pytest.mark.parametrize(
    ("dtype", "hidden", "inner", "fp8"),
    [
        (torch.float32, 40, 24, False),
        (torch.float16, 64, 32, False),
        (torch.bfloat16, 50, 70, False),
        (torch.bfloat16, 256, 256, True),
    ],
    ids=str,
)
def test_experts(rig, dtype, hidden, inner, fp8):
    backend, experts = rig.backend(dtype), 5
    gate_up, exact_gate_up, _ = random_matrix(rig, dtype, experts, 2 * inner, hidden, scales=2 * fp8)
    down, exact_down, _ = random_matrix(rig, dtype, experts, hidden, inner, scales=2 * fp8)
    packed = backend.pack(gate_up, gated=True), backend.pack(down)
    for tokens in (1, 7, 70 if rig.interpreted else 300):
        x, weights = torch.randn(tokens, hidden).to(dtype), torch.rand(tokens, 2)
        # Every token takes expert 3, and none takes expert 4.
        picks = torch.stack([torch.randint(3, (tokens,)), torch.full((tokens,), 3)], 1).int()
        out = backend.experts(rig.strided(x), rig.put(picks), rig.put(weights), *packed)
        assert out.dtype == dtype
        assert_near(out, oracle.experts(x, picks, weights, exact_gate_up, exact_down), TOLERANCE[dtype])
