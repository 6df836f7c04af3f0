"""The scan's rules, on a few lines of machine code. `test_compiles.py` tries it on a real kernel."""

import pytest
from support.sass import parse, wgmma_hazards

OPEN = "HGMMA.64x128x16.F32.BF16 R24, R8, gdesc[UR4].tnspB, R24"  # reads R8 to R11
CLOSING = f"{OPEN}, gsb0"
OTHER_GROUP = "HGMMA.64x64x16.F32.BF16 R88, gdesc[UR8], R88, gsb0"
WAIT_FOR_ALL, WAIT_FOR_ALL_BUT_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, {running:#x}" for running in (0, 1))
WRITE = "MOV R11, RZ"

CASES = {
    "no wait": ([CLOSING, WRITE], True),
    "a wait": ([CLOSING, WAIT_FOR_ALL, WRITE], False),
    "a wait before the group is closed": ([OPEN, WAIT_FOR_ALL, WRITE], True),
    "a group closed by a later wgmma": ([OPEN, OTHER_GROUP, WAIT_FOR_ALL, WRITE], False),
    "a wait that spares the last group": ([CLOSING, WAIT_FOR_ALL_BUT_ONE, WRITE], True),
    "a wait that spares a later group": ([CLOSING, OTHER_GROUP, WAIT_FOR_ALL_BUT_ONE, WRITE], False),
    "a branch around the later group": ([CLOSING, "@P0 BRA 0x30", OTHER_GROUP, WAIT_FOR_ALL_BUT_ONE, WRITE], True),
    "a branch around the wait": ([CLOSING, "@P0 BRA 0x30", WAIT_FOR_ALL, WRITE], True),
    "a jump over the write": ([CLOSING, "BRA 0x30", WRITE, "EXIT"], False),
    "the next turn of a loop": ([WRITE, CLOSING, "@!P1 BRA 0x0", WAIT_FOR_ALL], True),
    "an exit": ([CLOSING, "EXIT", WRITE], False),
    "an exit of some threads": ([CLOSING, "@P0 EXIT", WRITE], True),
    "the neighbouring registers": ([CLOSING, "MOV R7, R8", "MOV R12, R8"], False),
    "reads": ([CLOSING, "STS [R8], R9", "ISETP.GE.AND P0, PT, R8, R9, PT", "R2UR UR8, R8"], False),
    "a wide load": ([CLOSING, "LDSM.16.M88.4 R5, [R2]"], True),
    "a wide product": ([CLOSING, "IMAD.WIDE R7, R2, R3, R4"], True),
    "a result after a predicate": ([CLOSING, "SHFL.BFLY PT, R9, R2, 0x1, 0x1f"], True),
}


@pytest.mark.parametrize(("lines", "is_hazard"), CASES.values(), ids=CASES)
def test_a_write_is_a_hazard_until_a_wait_covers_the_wgmma(lines, is_hazard):
    code = parse("\n".join(f"/*{16 * place:04x}*/  {line} ;" for place, line in enumerate(lines)))
    assert len(code) == len(lines)
    assert len(wgmma_hazards(code)) == is_hazard
