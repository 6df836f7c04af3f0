"""The inline PTX that widens quantized values. The interpreter takes another path, so it is emulated here."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from octavo.kernels.gpu.blocks import to_bf16_ptx, widen

WORDS = np.arange(1 << 16, dtype=np.uint32)
FIELDS = [(field, 8, fp8) for fp8 in (False, True) for field in range(2)] + [(field, 4, False) for field in range(4)]


def expected_values(field, bits, fp8):
    codes = torch.from_numpy((WORDS >> bits * field & (1 << bits) - 1).astype(np.uint8))
    return codes - 7.5 if bits == 4 else codes.view(torch.float8_e4m3fn if fp8 else torch.int8).float()


def halves(register):
    return torch.from_numpy(np.broadcast_to(register, WORDS.shape).astype(np.uint32)).view(torch.bfloat16)


def permute(a, b, selectors):
    result = 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (b if selector & 4 else a) >> 8 * (selector & 3) & 0xFF
        result = result | ((byte >> 7) * 0xFF if selector & 8 else byte) << 8 * place
    return result


def look_up(a, b, c, truth):
    return sum((truth >> (4 * (a >> i & 1) + 2 * (b >> i & 1) + (c >> i & 1)) & 1) << i for i in range(32))


def fused_multiply_add(a, b, c):
    return (halves(a).double() * halves(b).double() + halves(c).double()).bfloat16()


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "shl.b32": lambda a, b: a << b,
    "shr.b32": lambda a, b: a >> b,
    "prmt.b32": permute,
    "lop3.b32": look_up,
    "fma.rn.bf16x2": fused_multiply_add,
}


@pytest.mark.parametrize(("field", "bits", "fp8"), FIELDS)
def test_the_ptx_is_exact_for_every_word(field, bits, fp8):
    registers = {"$1": WORDS | WORDS[::-1] << 16}
    for statement in to_bf16_ptx(field, bits, fp8).split(";")[1:-1]:
        instruction, target, *sources = re.split(r"[,\s]+", statement.strip())
        operands = (registers[name] if name in registers else int(name, 0) for name in sources)
        registers[target] = INSTRUCTIONS[instruction](*operands)
    low, high = registers["$0"].view(-1, 2).float().T
    expected = expected_values(field, bits, fp8)
    for actual in (low, high.flip(0)):
        assert torch.equal(actual[expected.isfinite()], expected[expected.isfinite()])


@triton.jit
def _widen_kernel(words, out, FIELD: tl.constexpr, BITS: tl.constexpr, FP8: tl.constexpr):
    index = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(out + index, widen(tl.load(words + index), FIELD, BITS, FP8, out.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("field", "bits", "fp8"), FIELDS)
def test_the_kernel_is_exact_for_every_word(field, bits, fp8, dtype, device):
    out = torch.empty(len(WORDS), dtype=dtype, device=device)
    _widen_kernel[(16,)](torch.from_numpy(WORDS.astype(np.int16)).to(device), out, field, bits, fp8)
    expected = expected_values(field, bits, fp8)
    assert torch.equal(out.cpu().float()[expected.isfinite()], expected[expected.isfinite()])
