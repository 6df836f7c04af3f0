"""Drives grammars with no engine, waiting for each answer."""

import contextlib
import itertools
import time
from pathlib import Path

import numpy as np
from octavo.configs.sampling import Sampling
from octavo.engine.grammar.pool import Grammars
from octavo.engine.messages import Request

_ids = itertools.count()


def open_grammars(folder=None, slots=8):
    """For a checkpoint of 320 tokens, which are bytes if it has no tokenizer."""
    file = Path(folder, "tokenizer.json") if folder else None
    return contextlib.closing(Grammars(file.read_bytes() if file and file.is_file() else b"", 320, slots))


def begin(grammars, grammar, stop_ids=(300, 301), tenant=""):
    return grammars.open(Request(next(_ids), [], Sampling(1, grammar=grammar, stop_ids=stop_ids), tenant))


def settle(grammars, condition):
    deadline = time.monotonic() + 120
    grammars.send()
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        grammars.poll(0.05)


def allowed(grammars, matcher, drafts=()):
    """The ids that may come next, then those after each draft."""
    settle(grammars, lambda: matcher.ready)
    if drafts:
        matcher.try_drafts(drafts)
        settle(grammars, lambda: matcher.ready)
    bits = np.unpackbits(matcher.allowed(len(drafts)).view(np.uint8), axis=1, bitorder="little")
    return [np.flatnonzero(row).tolist() for row in bits]


def accepts(grammars, grammar, ids, stop_id=300):
    """Whether the grammar allows these tokens and then the end."""
    matcher = begin(grammars, grammar, [stop_id])
    try:
        masks = allowed(grammars, matcher, list(ids))
    finally:
        grammars.release(matcher.request)
    return all(id in mask for id, mask in zip([*ids, stop_id], masks, strict=True))
