"""Reads the machine code that `cuobjdump -sass` prints, and scans it for the `wgmma` hazard.

Hopper's `wgmma` (a GMMA in machine code) runs asynchronously, and may take its left operand from four registers.
They must keep their values until a wait has covered it. ptxas before 13.3 can reuse them earlier
(triton-lang/triton#9433), which gives wrong products now and then and no error.
"""

import re
from typing import NamedTuple

LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
OPERAND_REGISTERS = 4
WAIT = "WARPGROUP.DEPBAR.LE"  # until at most so many groups of wgmmas are running


class Instruction(NamedTuple):
    address: int
    predicated: bool
    opcode: str
    operands: tuple[str, ...]

    def __str__(self):
        return f"{self.address:04x}: {self.opcode} {', '.join(self.operands)}"

    @property
    def is_wgmma(self):
        return "GMMA" in self.opcode

    @property
    def target(self):
        """The address that it may jump to, or None."""
        return int(self.operands[-1], 16) if self.opcode.split(".")[0] == "BRA" else None

    @property
    def falls_through(self):
        ends = self.opcode == "EXIT" or (self.opcode == "BRA" and len(self.operands) == 1)
        return self.predicated or not ends

    @property
    def left_operand(self):
        """The registers of a wgmma's left operand. Empty if that is in shared memory."""
        return _registers(self.operands[1], OPERAND_REGISTERS) if self.is_wgmma else set()

    @property
    def written(self):
        """A result is the first operand, or follows a predicate. Wgmmas run in order, so theirs do not count."""
        name, *modifiers = self.opcode.split(".")
        if self.is_wgmma or name == "WARPSYNC":
            return set()
        follows_predicate = name in ("SHFL", "LOP3", "ATOM", "ATOMG") and self.operands[0].startswith("P")
        if {"128", "4"} & {*modifiers}:
            count = 4
        else:
            count = 2 if {"64", "2", "WIDE"} & {*modifiers} or self.opcode == "CS2R" else 1
        return _registers(self.operands[follows_predicate], count)


class Hazard(NamedTuple):
    wgmma: Instruction
    write: Instruction


def parse(sass):
    return [
        Instruction(int(address, 16), bool(predicate), opcode, tuple(each.strip() for each in operands.split(",")))
        for address, predicate, opcode, operands in LINE.findall(sass)
    ]


def wgmma_hazards(code):
    """Every write, on any path through the code, to the left operand of a wgmma that may still be running."""
    return [
        Hazard(wgmma, other)
        for place, wgmma in enumerate(code)
        if wgmma.left_operand
        for other in _while_running(code, place)
        if other.written & wgmma.left_operand
    ]


def _while_running(code, start):
    """The instructions that can be reached from the wgmma at `start` before a wait covers it.

    A wgmma with the operand `gsb0` closes a group. Each path counts the groups closed so far, this wgmma's own
    first, and ends at a wait that lets fewer than that many run on.
    """
    places = {instruction.address: place for place, instruction in enumerate(code)}
    fewest_closed, paths = {}, [(start, 0)]
    while paths:
        place, closed = paths.pop()
        if place == len(code) or fewest_closed.get(place, closed + 1) <= closed:
            continue  # a path with no more groups closed has been here, and goes at least as far
        fewest_closed[place], instruction = closed, code[place]
        if not instruction.predicated:
            if instruction.opcode == WAIT and int(instruction.operands[1], 16) < closed:
                continue
            closed += instruction.is_wgmma and "gsb0" in instruction.operands
        if instruction.target is not None:
            paths.append((places[instruction.target], closed))
        if instruction.falls_through:
            paths.append((place + 1, closed))
    return [code[place] for place in sorted(fewest_closed)]


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()
