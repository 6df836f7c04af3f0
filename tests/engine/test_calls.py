"""Calls between ranks arrive as they were sent, and no bytes decode to anything else."""

import contextlib
import dataclasses
import random
import re
from pathlib import Path

import numpy as np
import pytest
from octavo.engine.calls import CallCodec, call_bytes
from octavo.engine.parallel import CALLS, Leader
from octavo.engine.sampler import Picks
from octavo.engine.worker import Worker
from octavo.scheduler.step import Score, Step, Transfer

ROWS = np.arange(5, dtype=np.int32)
TRANSFERS = [Transfer(7, True, [(1, 2), (3, 4)]), Transfer(8, False, [])]
STEP = Step(ROWS, ROWS + 1, ROWS + 2, ROWS % 2, ROWS[:0], admissions=[(0, 1 << 40)], page_edits=[(0, 1, 2, -1)] * 3)
STEP.scores, STEP.groups, STEP.transfers = [Score(1, 2, ROWS, 3)], [(ROWS[:2], 64)], TRANSFERS
DRAWS = {"strided": ROWS[::2], "floats": np.array([0.1, -np.inf, np.nan], np.float32), "wide": ROWS.astype(np.uint64)}
EXAMPLES = {
    "forward": (STEP,),
    "sample": (Picks(DRAWS, {"masks": np.arange(6, dtype=np.int32).reshape(2, 3).T, "flags": ROWS > 1}, 4),),
    "start_transfers": (TRANSFERS,),
    "poll_transfers": (True, 3),
    "close": (),
}


@pytest.mark.parametrize("method", EXAMPLES)
def test_a_call_arrives_as_it_was_sent(method):
    data = CALLS.encode(method, EXAMPLES[method])
    assert call_bytes(data) == len(data)
    assert repr(CALLS.decode(data + b"padding")) == repr((method, EXAMPLES[method]))  # shows every type and dtype


def test_numpy_scalars_arrive_as_python_ones():
    assert repr(CALLS.decode(CALLS.encode("poll_transfers", (np.True_, np.int64(3))))[1]) == "(True, 3)"


def test_the_calls_are_the_workers_public_methods():
    assert {name for name in vars(Worker) if not name.startswith("_")} == EXAMPLES.keys() <= vars(Leader).keys()
    other = CallCodec([Worker.close] * len(EXAMPLES) + [Worker.forward])
    with pytest.raises(ValueError, match="no method"):
        CALLS.decode(other.encode("forward", (STEP,)))


@dataclasses.dataclass(slots=True)
class Grown(Picks):
    share: float | None = None
    tables: dict[int, list[tuple[int, int, int]]] = dataclasses.field(default_factory=dict)
    optional: np.ndarray | None = None


def test_a_new_field_needs_no_code():
    def sample(picks: Grown) -> None: ...

    codec = CallCodec([sample])
    for picks in (Grown(DRAWS), Grown({}, share=0.5, tables={1: [(2, 3, 4)]}, optional=ROWS)):
        assert repr(codec.decode(codec.encode("sample", (picks,)))) == repr(("sample", (picks,)))


def test_arrays_of_objects_are_refused():
    data = CALLS.encode("forward", (STEP,))
    with pytest.raises(ValueError, match="literal_error"):
        CALLS.decode(data.replace(b'"i"', b'"O"', 1))


def test_damaged_calls_raise_only_value_errors():
    chance = random.Random(0)
    for _ in range(5000):
        data = CALLS.encode(*chance.choice([*EXAMPLES.items()]))
        for _ in range(chance.randint(1, 3)):
            start = chance.randrange(len(data))
            data[start : start + 1] = chance.choice([chance.randbytes(1), b"9" * chance.randint(1, 24), b"-", b"["])
        with contextlib.suppress(ValueError):
            assert CALLS.decode(data)[0] in EXAMPLES


def test_no_source_uses_torchs_collectives_that_unpickle():
    root = Path(__file__).parents[2]
    sources = [path for part in ("engine", "models", "kernels", "tools") for path in (root / part).rglob("*.py")]
    assert sources
    assert not [path for path in sources if re.search(r"gather_object|_object_list", path.read_text())]
