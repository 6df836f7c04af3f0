"""Runs steps on one device. Nothing here waits for it, but `Pending.wait`."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..configs.budget import BatchLimits
from ..configs.layout import CacheLayout
from ..configs.retention import pages_for
from ..kernels.backend import Batch, Bucket, Draws, Rows
from ..models.decoder import Decoder
from ..models.expansion import ExpandedRow
from ..scheduler.step import Score, Step
from .device import Device, Mark
from .graphs import StepGraphs
from .logits import DeviceLogprobs, constrain, summarize
from .messages import Logprobs
from .sampler import Picks
from .staging import Recordings, Tensors, upload
from .tails import Tails

SCORED_AT_ONCE = 256  # rows of vocabulary-wide logits


class Result(NamedTuple):
    tokens: list[int]  # one for each sample
    logprobs: Logprobs | None  # of `logprob_samples`
    logprob_samples: np.ndarray | None
    scores: dict[int, Logprobs]  # by request
    seconds: float


@dataclass(slots=True)
class Pending:
    """A launched step. Its tensors are on the host, and hold their values once `end` has passed."""

    start: Mark
    end: Mark
    tokens: Tensor | None = None
    logprobs: DeviceLogprobs | None = None
    logprob_samples: np.ndarray | None = None
    scores: dict[int, list[DeviceLogprobs]] = field(default_factory=dict)

    def wait(self) -> Result:
        self.end.synchronize()
        return Result(
            tokens=[] if self.tokens is None else self.tokens.tolist(),
            logprobs=self.logprobs and _join_logprobs([self.logprobs]),
            logprob_samples=self.logprob_samples,
            scores={request: _join_logprobs(parts) for request, parts in self.scores.items()},
            seconds=self.start.elapsed_time(self.end) / 1000,
        )


class Forward(NamedTuple):
    """Between a step's two halves."""

    start: Mark
    hidden: Tensor  # a row for each sample, then padding or scored tokens
    replayed: bool
    scores: dict[int, list[DeviceLogprobs]]


class Runner:
    def __init__(
        self, model: Decoder, layout: CacheLayout, device: Device, limits: BatchLimits, max_length: int
    ) -> None:
        self.model, self.backend, self.layout, self.device = model, model.backend, layout, device
        on_device = {"dtype": torch.int32, "device": device.torch_device}
        self.tails = Tails(layout, limits, device) if layout.tails else None
        tables = len(layout.lanes) + bool(self.tails)
        self.page_tables = torch.zeros(tables, limits.rows, pages_for(max_length), **on_device)
        self.last_tokens = torch.zeros(limits.rows + 1, **on_device)  # the extra one takes padding's
        self._graphs: StepGraphs | None = None
        self._recordings: Recordings | None = None
        self._forward: Forward | None = None
        self.allocate(1)

    def allocate(self, pages: int) -> None:
        self.arena = self.device.allocate(pages * self.layout.page_bytes).view(pages, self.layout.page_bytes)
        self.caches = []
        for index, layer in enumerate(self.layout.layers):
            exact = (self.tails.exact_parts(index, self.arena, self.page_tables),) if self.tails else ()
            self.caches.append(self.backend.open_cache(layer, self.arena, self.page_tables[layer.lane], *exact))

    def capture(self, bucket: Bucket, step: Step, picks: Picks) -> None:
        """`step` is any that fits the bucket. The largest bucket must come first."""
        if self._graphs is None:
            self._graphs = StepGraphs(self.device, self.model.norm.new_zeros(bucket.tokens, len(self.model.norm)))
        plan = self._plan(step, len(step.slots), bucket)
        self._graphs.capture_forward(bucket, lambda inputs: self._run_model(inputs, []), _token_arrays(step), plan)
        if not bucket.is_mixed:
            self._graphs.capture_sampling(
                bucket.tokens, lambda hidden, inputs: self._draw(self.model.logits(hidden), inputs), picks.draws
            )

    def record_small_steps(self) -> None:
        self._recordings = Recordings(self.device, lambda inputs: self._run_model(inputs, []))

    def forward(self, step: Step) -> None:
        """Also for a step with no rows, which may still edit the page tables."""
        start = self.device.mark()
        if page_edits := step.page_edits + (self.tails.page_edits(step) if self.tails else []):
            *where, pages = np.array(page_edits, np.int32).T
            places = np.array(np.ravel_multi_index(tuple(where), self.page_tables.shape), np.int32)
            edits = upload(self.device, {"places": places, "pages": pages})
            self.page_tables.view(-1)[edits["places"]] = edits["pages"]
        for source, target in step.copies:
            self.arena[target].copy_(self.arena[source])
        if not len(step.slots):
            return
        if self._graphs and (bucket := self._graphs.find_bucket(step)):
            hidden = self._graphs.forward(bucket, _token_arrays(step), self._plan(step, len(step.slots), bucket))
            self._forward = Forward(start, hidden, True, {})
            return
        planned = self.model.expansion.first_row(step.counts, step.lengths)
        arrays, expanded = _token_arrays(step) | self._plan(step, planned, None), _expanded_rows(step, planned)
        if self._recordings and not (expanded or step.scores) and (recording := self._recordings.find(arrays)):
            self._forward = Forward(start, recording(arrays), False, {})
            return
        inputs = upload(self.device, arrays)
        hidden = self._run_model(inputs, expanded)
        scores = self._score(step.scores, hidden[int(step.samples.sum()) :], inputs["targets"]) if step.scores else {}
        self._forward = Forward(start, hidden, False, scores)

    def sample(self, picks: Picks) -> Pending:
        assert self._forward is not None
        (start, hidden, replayed, scores), self._forward = self._forward, None
        samples, tokens, logprobs = len(picks.draws["slots"]), None, None
        if samples and self._graphs and replayed and not picks.extras:
            tokens = self._graphs.sample(picks.draws)
        if samples and tokens is None:
            inputs, logits = upload(self.device, picks.draws | picks.extras), self.model.logits(hidden[:samples])
            wanted = inputs.get("logprob_samples")
            raw = None if wanted is None else logits[wanted].log_softmax(1)
            constrain(logits, inputs)
            tokens = self._draw(logits, inputs)
            if raw is not None:
                logprobs = self._download(summarize(raw, tokens[wanted], picks.alternatives))
        tokens = None if tokens is None else self.device.download(tokens)
        return Pending(start, self.device.mark(), tokens, logprobs, picks.extras.get("logprob_samples"), scores)

    def close(self) -> None:
        """NCCL cannot shut down while a graph holds its collectives."""
        self.device.mark().synchronize()
        self._graphs = None
        self.device.release_graphs()

    def _plan(self, step: Step, rows: int, bucket: Bucket | None) -> dict[str, np.ndarray]:
        """The attention of the step's first `rows` rows."""
        if not rows:
            return {}
        plan = self.backend.plan(Rows(step.slots[:rows], step.counts[:rows], step.lengths[:rows], step.groups, bucket))
        return {f"work.{name}": array for name, array in plan.items()}

    def _run_model(self, inputs: Tensors, expanded: list[ExpandedRow]) -> Tensor:
        work = {name.removeprefix("work."): tensor for name, tensor in inputs.items() if name.startswith("work.")}
        tokens, slots = inputs["tokens"], inputs["slots"]
        tokens = torch.where(tokens < 0, self.last_tokens[slots], tokens)
        return self.model(tokens, Batch(inputs["positions"], slots, work), self.caches, expanded, inputs["keep"])

    def _draw(self, logits: Tensor, inputs: Tensors) -> Tensor:
        tokens = self.backend.sample(logits, Draws(*(inputs[name] for name in Draws._fields)))
        # A row that failed may already be in the next step, which must get a real token.
        self.last_tokens[inputs["slots"]] = tokens.clamp(min=0)
        return tokens

    def _score(self, scores: list[Score], hidden: Tensor, targets: Tensor) -> dict[int, list[DeviceLogprobs]]:
        sizes = [len(score.targets) for score in scores]
        return {
            score.request: [
                self._download(summarize(self.model.logits(part).log_softmax(1), tokens, score.alternatives))
                for part, tokens in zip(states.split(SCORED_AT_ONCE), ids.split(SCORED_AT_ONCE), strict=True)
            ]
            for score, states, ids in zip(scores, hidden.split(sizes), targets.split(sizes), strict=True)
        }

    def _download(self, logprobs: DeviceLogprobs) -> DeviceLogprobs:
        return DeviceLogprobs(*map(self.device.download, logprobs))


def _token_arrays(step: Step) -> dict[str, np.ndarray]:
    """What the model takes for each token. `keep` lists those whose hidden state is sampled from or scored."""
    ends = step.counts.cumsum(dtype=np.int32)
    every_token = np.arange(len(step.tokens), dtype=np.int32)
    sample_ends = step.samples.cumsum(dtype=np.int32)
    sampled = (ends - sample_ends).repeat(step.samples) + every_token[: sample_ends[-1]]
    keep = np.concatenate([sampled, *(every_token[score.first_token :][: len(score.targets)] for score in step.scores)])
    arrays = {
        "tokens": step.tokens,
        "positions": (step.lengths - ends).repeat(step.counts) + every_token,
        "slots": step.slots.repeat(step.counts),
        "keep": keep if len(keep) else every_token[:1],  # kernels take no empty batch
    }
    if step.scores:
        arrays["targets"] = np.concatenate([score.targets for score in step.scores])
    return arrays


def _expanded_rows(step: Step, first: int) -> list[ExpandedRow]:
    if first == len(step.slots):
        return []
    columns = (step.counts.cumsum() - step.counts, step.counts, step.slots, step.lengths)
    return [ExpandedRow(*row) for row in zip(*(column[first:].tolist() for column in columns), strict=True)]


def _join_logprobs(parts: list[DeviceLogprobs]) -> Logprobs:
    return Logprobs(*(torch.cat(column).numpy() for column in zip(*parts, strict=True)))
