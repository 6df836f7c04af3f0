"""The loop: schedule a step, launch it, and digest the one before."""

import time
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from ..configs.blueprint import Blueprint
from ..configs.errors import OctavoError, RequestError
from ..configs.settings import EngineSettings
from ..scheduler.scheduler import Scheduler, SchedulerLimits
from ..scheduler.sequence import Sequence
from .device import Device, explaining_out_of_memory, open_device
from .grammar.matcher import Matcher
from .grammar.pool import Grammars
from .messages import Finish, Logprobs, Outputs, Request, Stats
from .parallel import Leader
from .runner import Pending, Result
from .sampler import Sampler
from .worker import Worker

NOT_FINITE = "The model's logits were not finite, or left no token to pick."
GRAMMAR_POLL_SECONDS = 0.005
READY_BYTES = 1 << 28  # of the pool, beyond what is in use. On a CPU the rest takes no memory yet.


class Engine:
    """For one thread. Callers check that ids are in the vocabulary and that a request fits the context."""

    @torch.inference_mode()
    @explaining_out_of_memory()
    def __init__(self, settings: EngineSettings, device: Device | None = None) -> None:
        blueprint = Blueprint.find(settings)
        tokenizer = blueprint.checkpoint.folder / "tokenizer.json"
        tokenizer_file = tokenizer.read_bytes() if tokenizer.is_file() else b""  # later it may be gone or changed
        if settings.tensor_parallel_size > 1:
            self.worker = worker = Leader(blueprint)
        else:
            self.worker = worker = Worker(blueprint, device or open_device(settings.device))
        self.info, self.depth = worker.info, worker.device.depth
        shares_reads = settings.prefix_attention and any(lane.is_full for lane in worker.layout.lanes)
        self.scheduler = Scheduler(
            SchedulerLimits(
                lanes=worker.layout.lanes,
                pages=self.info.device_pages,
                max_rows=self.info.max_num_seqs,
                max_tokens=self.info.max_num_batched_tokens,
                prefix_caching=settings.prefix_caching,
                min_shared_reads=worker.runner.backend.min_shared_reads if shares_reads else None,
                max_draft_rows=worker.max_draft_rows,
                seals_pages=worker.layout.tails is not None,
            )
        )
        self._sampler = Sampler(self.info.max_num_seqs, self.info.vocab_size)
        self._grammars = Grammars(tokenizer_file, self.info.vocab_size, self.info.max_num_seqs)
        # Outside the scheduler until their matchers are ready: new requests, and sequences whose mask was late.
        self._held: dict[int, tuple[Request | Sequence, Matcher]] = {}
        self._pending: deque[Pending] = deque()
        self._digested_at = 0.0
        self._ready_pages = 0
        self._most_host_pages = self.info.host_pages
        self._host_grows_on_demand = settings.host_cache_gb is None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self._pending or self._held or self.scheduler.cache.offload.in_flight)

    def submit(self, request: Request) -> None:
        if request.sampling.grammar is None:
            self._enqueue(request, None)
        else:
            self._held[request.id] = request, self._grammars.open(request)

    def abort(self, request: int) -> None:
        self._held.pop(request, None)
        self._grammars.release(request)
        self.scheduler.abort(request)
        self._sampler.remove(request)

    def reset_prefixes(self, tenant: str) -> None:
        self.scheduler.cache.forget_tenant(tenant)

    @torch.inference_mode()
    @explaining_out_of_memory()
    def step(self) -> Outputs:
        """Launches at most one step and digests at most one."""
        outputs, scheduler = Outputs(), self.scheduler
        if self._held:
            self._enqueue_ready(outputs)
        if scheduler.needs_results:
            self._digest(outputs)
        step = scheduler.schedule()
        self._sampler.admit(step.admissions)
        if matchers := self._sampler.try_drafts(step):
            self._grammars.send()
        self.worker.forward(step)
        if launched := len(step.slots) > 0:
            if self._pending and self._sampler.needs_history(step):
                self._digest(outputs)  # while the device runs the forward pass
            if matchers:
                self._hold_late(matchers)
            self._pending.append(self.worker.sample(self._sampler.plan(step)))
            self._end_failed_grammars(outputs)  # their rows were sampled with no mask
        if step.transfers:
            self.worker.start_transfers(step.transfers)
        stalled = not self._pending
        if len(self._pending) >= (self.depth if launched else 1):
            self._digest(outputs)
        self._finish_transfers(wait=stalled)
        return outputs

    @torch.inference_mode()
    def prepare(self) -> bool:
        """While idle: readies one more of the pages that will be taken next. False if there is none to ready."""
        pool = self.scheduler.cache.pool
        if self._ready_pages >= min(pool.size, pool.size - len(pool.free) + READY_BYTES // self.info.page_bytes):
            return False
        self.worker.device.touch(self.worker.runner.arena[self._ready_pages])
        self._ready_pages += 1
        return True

    def run(self, requests: Iterable[Request]) -> Iterator[Outputs]:
        for request in requests:
            self.submit(request)
        while self.busy:
            yield self.step()

    def stats(self) -> Stats:
        scheduler, cache = self.scheduler, self.scheduler.cache
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.sequences) - len(scheduler.running) + len(self._held),
            compiling=len(self._held),
            pages_used=cache.pool.size - cache.available,
            pages_shared=cache.pool.shared,
            pages_cached=cache.available - len(cache.pool.free),
            pages_offloaded=len(cache.offload.host.entries),
            queried_tokens=scheduler.queried_tokens,
            device_hit_tokens=scheduler.device_hit_tokens,
            host_hit_tokens=scheduler.host_hit_tokens,
            preemptions=scheduler.preemptions,
            drafted_tokens=scheduler.drafter.drafted,
            accepted_tokens=scheduler.drafter.accepted,
            computed_tokens=scheduler.computed_tokens,
        )

    def close(self) -> None:
        self._grammars.close()
        self.worker.close()

    def _enqueue(self, request: Request, matcher: Matcher | None) -> None:
        if not self.scheduler.sequences:
            self._digested_at = time.perf_counter()
        self._sampler.add(request, matcher)
        owner = request.tenant, request.salt
        self.scheduler.add(Sequence(request.id, request.prompt, request.sampling, owner, request.priority))

    def _enqueue_ready(self, outputs: Outputs) -> None:
        idle = not (self.scheduler.sequences or self._pending or any(each.ready for _, each in self._held.values()))
        self._grammars.poll(GRAMMAR_POLL_SECONDS if idle else 0)
        for request, (held, matcher) in list(self._held.items()):
            if error := matcher.grammar.error:
                self.abort(request)
                outputs.finished[request] = _failure(error)
            elif matcher.ready:
                del self._held[request]
                if isinstance(held, Sequence):
                    self.scheduler.add(held)
                else:
                    self._enqueue(held, matcher)

    def _hold_late(self, matchers: list[Matcher]) -> None:
        """A sequence whose mask is late leaves the batch, as if preempted, and returns when the mask is there."""
        sequences = self.scheduler.sequences
        matchers = [matcher for matcher in matchers if matcher.request in sequences]
        for matcher in self._grammars.wait(matchers, alone=len(matchers) == len(sequences)):
            self._held[matcher.request] = sequences[matcher.request], matcher
            self.scheduler.abort(matcher.request)

    def _finish_transfers(self, wait: bool) -> None:
        offload = self.scheduler.cache.offload
        wanted = self._most_host_pages
        if self._host_grows_on_demand:
            wanted = min(wanted, offload.wanted_host_pages)
        if offload.in_flight or offload.host.size < wanted:
            ended, host_pages, self._most_host_pages = self.worker.poll_transfers(wait, wanted)
            offload.host.grow(host_pages)
            for transfer, seconds in ended.items():
                self.scheduler.finish_transfer(transfer, seconds)

    def _digest(self, outputs: Outputs) -> None:
        result = self._pending.popleft().wait()
        broken = [request for request, scores in result.scores.items() if np.isnan(scores.chosen).any()]
        # The time since the last result counts too: a step with drafts cannot overlap with its neighbours.
        earlier, self._digested_at = self._digested_at, time.perf_counter()
        progress = self.scheduler.commit(result.tokens, broken, max(result.seconds, self._digested_at - earlier))
        outputs.started, outputs.tokens = progress.started, progress.tokens
        outputs.prompt_logprobs = {request: result.scores[request] for request in progress.scored}
        for request, first in progress.first_sample.items():
            count, alternatives = len(progress.tokens[request]), self._sampler.alternatives(request)
            outputs.logprobs[request] = _slice_logprobs(result, first, count, alternatives)
        for request, reason in progress.finished.items():
            dead_end = self._sampler.dead_end(request) if reason == "error" else None
            finish = Finish(reason, NOT_FINITE if reason == "error" else None)
            outputs.finished[request] = _failure(dead_end) if dead_end else finish
            self._sampler.remove(request)
            self._grammars.release(request)
        self._sampler.advance(progress.tokens)
        self._grammars.send()

    def _end_failed_grammars(self, outputs: Outputs) -> None:
        while self._sampler.failures:
            request, error = self._sampler.failures.popitem()
            self.abort(request)
            outputs.finished[request] = _failure(error)


def _failure(error: OctavoError) -> Finish:
    return Finish("error", str(error), isinstance(error, RequestError))


def _slice_logprobs(result: Result, first_sample: int, count: int, alternatives: int) -> Logprobs:
    assert result.logprobs is not None and result.logprob_samples is not None
    first = result.logprob_samples.searchsorted(first_sample)
    chosen, top_ids, top = (column[first : first + count] for column in result.logprobs)
    return Logprobs(chosen, top_ids[:, :alternatives], top[:, :alternatives])
