"""`octavo quality`: what a lossy setting changes, measured through the engine while it reads its cache."""

import gc
import itertools
import math
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from rich.table import Table

from ..configs.blueprint import Blueprint
from ..configs.budget import size_text
from ..configs.errors import OctavoError
from ..configs.layer_budgets import band_tokens
from ..configs.log import log
from ..configs.sampling import WHOLE_VOCABULARY, Sampling
from ..configs.settings import EngineSettings
from ..engine.messages import Outputs, Request
from .corpus import HELD_OUT, Reader
from .output import progress_bar, table

STEP_TOKENS = 256  # a step's whole distributions are in memory at once
MAX_SCORED = 1024  # tokens of a passage; the reference's distributions for them wait on disk
ANSWER_TOKENS = 8
PLACES = ("harbour", "orchard", "library", "windmill", "lighthouse", "bakery", "observatory")


class Fact(NamedTuple):
    prompt: list[int]
    answer: str
    depth: float


def plant_facts(reader: Reader, context: int, count: int) -> list[Fact]:
    """Each prompt holds a number at its own depth, and ends where the model should repeat it."""
    text = [token for tokens in reader.tokens(context * count) for token in tokens]
    draw, facts = random.Random(0), []
    for index in range(count):
        lead = f"\n\nThe secret code of the {PLACES[index % len(PLACES)]} is"
        answer, depth = str(draw.randrange(10_000, 100_000)), (index + 0.5) / count
        fact = reader.encode(f"{lead} {answer}. Remember it.\n\n")
        question = reader.encode(f"\n\nNow recall the secret code.{lead}")
        room = context - ANSWER_TOKENS - len(reader.opening + fact + question)
        if room < 1:
            raise OctavoError(f"--context {context} leaves no room for text around a planted fact.")
        filler, cut = [text[(index * room + at) % len(text)] for at in range(room)], int(depth * room)
        facts.append(Fact(reader.opening + filler[:cut] + fact + filler[cut:] + question, answer, depth))
    return facts


def run(
    settings: EngineSettings,
    reference: str | None,
    texts: Sequence[Path],
    length: int,
    count: int,
    context: int | None,
    fact_count: int,
) -> dict[str, Any]:
    candidate = Blueprint.find(settings)
    baseline = candidate.using(kv_cache_dtype="auto", layer_budgets=[], layer_budget_total=None).settings
    if reference:
        baseline = baseline.model_copy(update={"model": reference, "revision": None})
    original = Blueprint.find(baseline)
    context = context or min(4096, candidate.model.max_length)
    for blueprint in (original, candidate):
        blueprint.check_length("--length", length)
        blueprint.check_length("--context", context)
        blueprint.layout(2)  # a bad setting is refused before any long work
    if not reference and settings.kv_cache_dtype == "auto" and min(band_tokens(settings), default=length) >= length:
        log.warning("No setting changes a passage: try --kv-cache-dtype, --reference, or budgets under --length.")
    reader = Reader(candidate.checkpoint, texts)
    if reference and (
        original.model.vocab_size != candidate.model.vocab_size
        or Reader(original.checkpoint).tokenizer.pretrained.get_vocab() != reader.tokenizer.pretrained.get_vocab()
    ):
        raise OctavoError(f"{reference} has another vocabulary, so its predictions cannot be compared.")
    passages = reader.passages(length, count)
    if reference and count <= HELD_OUT and len(reader.passages(length, 3)) == 3:
        passages = reader.split(length, 2 * HELD_OUT)[0][:count]  # `convert` may have been fitted to the others
    [report] = compare(baseline, [settings], reader, passages, plant_facts(reader, context, fact_count))
    return report


def compare(
    reference: EngineSettings,
    candidates: Sequence[EngineSettings],
    reader: Reader,
    passages: Sequence[list[int]],
    facts: Sequence[Fact] = (),
) -> list[dict[str, Any]]:
    """The engines run one after the other, so that a model which fits its device once is enough."""
    length, context = len(passages[0]), len(facts[0].prompt) + ANSWER_TOKENS if facts else 0
    scored, sides = min(length // 2, MAX_SCORED), []
    with tempfile.TemporaryFile() as spool, progress_bar() as progress:
        task = progress.add_task("", total=(1 + len(candidates)) * (len(passages) * length + len(facts) * context))
        for settings in (reference, *candidates):
            progress.update(task, description="Running the candidate" if sides else "Running the reference")
            spool.seek(0)
            gc.collect()  # the engine measures what memory is free, so the last model must be gone
            trial, scores, retrieved = Trial(settings, max(length, context)), [], []
            with closing(trial.engine):
                for passage in passages:
                    scores.append(trial.score(passage, scored, spool, record=not sides))
                    progress.advance(task, length)
                for fact in facts:
                    retrieved.append(fact.answer in reader.tokenizer.decode(trial.complete(fact.prompt)))
                    progress.advance(task, context)
            likelihood, kl, same_top = np.transpose(scores)
            itemsize = 4 if trial.engine.info.dtype == "float32" else 2
            figures = {
                "perplexity": math.exp(-likelihood.mean()),
                "retrieved": retrieved,
                "cache_bytes": Blueprint.find(settings).request_bytes(length, itemsize),
            }
            sides.append((figures, kl, same_top))
            del trial
    before = sides[0][0]
    return [
        {
            "kl": float(kl.mean()),
            "kl_by_passage": kl.tolist(),
            "same_top_token": float(same_top.mean()),
            "perplexity_change": after["perplexity"] / before["perplexity"] - 1,
            "reference": before,
            "candidate": after,
            "passage_tokens": length,
            "scored_tokens": scored * len(passages),
            "fact_context": context,
            "fact_depths": [fact.depth for fact in facts],
        }
        for after, kl, same_top in sides[1:]
    ]


class Trial:
    """One engine, with a pool for one sequence."""

    def __init__(self, settings: EngineSettings, longest: int) -> None:
        from ..engine.engine import Engine

        small = {
            "max_model_len": longest,
            "kv_cache_tokens": longest,
            "max_num_seqs": 1,
            "max_num_batched_tokens": settings.max_num_batched_tokens or STEP_TOKENS,
            "host_cache_gb": 0,
            "enforce_eager": True,
        }
        self.engine = Engine(settings.model_copy(update=small))
        self._ids = itertools.count()

    def score(self, passage: list[int], scored: int, spool: IO[bytes], record: bool) -> np.ndarray:
        """Mean log-likelihood, KL and agreement of the last `scored` tokens.

        The reference writes its distributions to `spool`, and a candidate reads them.
        """
        skip, likelihood, kl, same_top = len(passage) - 1 - scored, 0.0, 0.0, 0
        for outputs in self._run(passage, Sampling(max_tokens=0, prompt_logprobs=WHOLE_VOCABULARY)):
            for chunk in outputs.prompt_logprobs.values():
                likelihood += float(chunk.chosen[skip:].sum())
                for row in chunk.top[skip:]:
                    if record:
                        _spool(spool, row)
                        continue
                    # Normalized again in fp64, because fp32's rounding is near the KL of a good format.
                    wanted, got = _normalized(np.frombuffer(spool.read(row.nbytes), row.dtype)), _normalized(row)
                    kl += float(np.sum(np.exp(wanted) * (wanted - got)))
                    same_top += int(wanted.argmax() == got.argmax())
                skip = max(0, skip - len(chunk.chosen))
        return np.array([likelihood, kl, same_top]) / scored

    def complete(self, prompt: list[int]) -> list[int]:
        steps = self._run(prompt, Sampling(max_tokens=ANSWER_TOKENS))
        return [token for outputs in steps for tokens in outputs.tokens.values() for token in tokens]

    def _run(self, prompt: list[int], sampling: Sampling) -> Iterator[Outputs]:
        if max(prompt) >= self.engine.info.vocab_size:
            raise OctavoError(f"The tokenizer gave the id {max(prompt)}, which the model does not have.")
        for outputs in self.engine.run([Request(next(self._ids), prompt, sampling)]):
            if error := next((finish.error for finish in outputs.finished.values()), None):
                raise OctavoError(error)
            yield outputs


def _spool(spool: IO[bytes], row: np.ndarray) -> None:
    try:
        spool.write(row.tobytes())
    except OSError as error:
        raise OctavoError(f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from None


def _normalized(logprobs: np.ndarray) -> np.ndarray:
    wide = logprobs.astype(np.float64)
    return wide - np.log(np.exp(wide).sum())


def render(report: dict[str, Any]) -> Table:
    before, after = report["reference"], report["candidate"]
    rows = [
        [
            f"Cache for {report['passage_tokens']:,} tokens",
            size_text(before["cache_bytes"]),
            f"{size_text(after['cache_bytes'])} ({after['cache_bytes'] / before['cache_bytes']:.1%})",
        ],
        ["Mean KL", "", f"{report['kl']:.5f}"],
        ["KL of the worst passage", "", f"{max(report['kl_by_passage']):.5f}"],
        ["Same top token", "", f"{report['same_top_token']:.1%}"],
        [
            "Perplexity",
            f"{before['perplexity']:.2f}",
            f"{after['perplexity']:.2f} ({report['perplexity_change']:+.1%})",
        ],
    ]
    if report["fact_depths"]:
        found = [f"{sum(each['retrieved'])} of {len(each['retrieved'])}" for each in (before, after)]
        rows.append([f"Facts found in {report['fact_context']:,} tokens", *found])
    title = f"Scored on {report['scored_tokens']:,} tokens"
    return table(title, ["", "Reference", "Candidate"], rows)
