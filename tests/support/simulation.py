"""A stand-in for the device that knows which tokens every page holds, and runs its work as late as it may."""

import random
from collections import deque
from itertools import accumulate

from octavo.configs.retention import PAGE_TOKENS
from octavo.scheduler.prefix import ABSENT
from octavo.scheduler.scheduler import Scheduler
from octavo.scheduler.step import LAST_SAMPLED

POISON = 7  # a prompt that holds it gives non-finite logits


def digests(owner, tokens):
    """For each position, a number that stands for its KV: it depends on every token up to there."""
    seed = sum(map(ord, "/".join(owner)))
    return list(accumulate(tokens, lambda state, token: hash((state, token)), initial=seed))[1:]


def predict(digest, token):
    """Mostly a cycle, so that some drafts stand and some do not."""
    return (token + 1) % 5 if digest % 6 else digest % 7


def expected_output(owner, prompt, sampling):
    tokens, digest = list(prompt), digests(owner, prompt)[-1]
    while len(tokens) < len(prompt) + sampling.max_tokens:
        tokens.append(predict(digest, tokens[-1]))
        digest = hash((digest, tokens[-1]))
        if tokens[-1] in sampling.stop_ids:
            break
    return tokens[len(prompt) :]


class Simulation:
    def __init__(self, limits, host_pages, depth, seed, failure_rate=0.0, copies_wait=True):
        self.scheduler, self.limits, self.depth = Scheduler(limits), limits, depth
        self.scheduler.cache.offload.host.grow(host_pages)
        self.scheduler.pacer.token_seconds = 1e-9
        self.step_seconds = lambda step: 0.0  # 0 is not timed
        self.random, self.failure_rate, self.copies_wait = random.Random(seed), failure_rate, copies_wait
        self.copy_chance = 0.7  # that a transfer moves one more page in a step
        self.device, self.host = {}, {}  # page -> {offset: (lane, digest)}
        self.tables, self.last_token, self.contexts = {}, {}, {}
        self.owners, self.prompts, self.outputs, self.finished, self.cached, self.scored = {}, {}, {}, {}, {}, {}
        self.unrun, self.results, self.transfers = deque(), deque(), []
        self.launched = self.run_count = self.grouped_steps = self.idle_steps = 0

    @property
    def busy(self):
        return bool(self.scheduler.sequences or self.scheduler.launched or self.transfers)

    def add(self, sequence):
        self.owners[sequence.id], self.prompts[sequence.id] = sequence.owner, list(sequence.tokens)
        self.outputs[sequence.id], self.scored[sequence.id] = [], []
        self.scheduler.add(sequence)

    def step(self):
        """As the engine's loop does."""
        scheduler = self.scheduler
        if scheduler.needs_results:
            self.commit()
        step = scheduler.schedule()
        assert step.counts.sum() <= self.limits.max_tokens
        contexts = {slot: list(scheduler.sequences[request].tokens) for slot, request in step.admissions}
        self.unrun.append((step, contexts))
        self.launched += 1
        for transfer in step.transfers:
            self.transfers.append((transfer, self.launched if self.copies_wait else 0, list(transfer.pages)))
        stalled = not scheduler.launched
        self.idle_steps = self.idle_steps + 1 if stalled and scheduler.sequences and not self.transfers else 0
        assert self.idle_steps < 4, "nothing runs and nothing is awaited"
        self.advance_transfers(wait=stalled)
        if len(scheduler.launched) >= (self.depth if len(step.slots) else 1):
            self.commit()
        self.check_pages()

    def run_until(self, count):
        while self.run_count < count:
            self.run_count += 1
            self.run(*self.unrun.popleft())

    def advance_transfers(self, wait):
        for index, entry in enumerate(list(self.transfers)):
            transfer, after, remaining = entry
            while remaining and ((wait and index == 0) or self.random.random() < self.copy_chance):
                self.run_until(after)
                page, copy = remaining.pop()
                if transfer.to_host:
                    self.host[copy] = dict(self.device.get(page, {}))
                else:
                    self.device[page] = dict(self.host[copy])
            if not remaining:
                self.transfers.remove(entry)
                if failed := self.random.random() < self.failure_rate:
                    for page, copy in transfer.pages:
                        (self.host if transfer.to_host else self.device)[copy if transfer.to_host else page] = {}
                self.scheduler.finish_transfer(transfer.id, None if failed else 0.0)

    def commit(self):
        while not self.results:
            self.run_until(self.run_count + 1)
        sampled, scores, seconds = self.results.popleft()
        progress = self.scheduler.commit(sampled, (), seconds)
        self.cached |= progress.started
        for request in progress.scored:
            self.scored[request] += scores[request]
        for request, tokens in progress.tokens.items():
            self.outputs[request] += tokens
        assert not progress.finished.keys() & self.finished.keys()
        self.finished |= progress.finished

    def run(self, step, admitted_tokens):
        for slot, request in step.admissions:
            self.contexts[slot] = self.owners[request], admitted_tokens[slot]
        for lane, slot, index, page in step.page_edits:
            self.tables[lane, slot, index] = page
        for source, target in step.copies:
            self.device[target] = dict(self.device[source])
        rows, packed, every_digest = [], step.tokens.tolist(), []
        for slot, count, length, samples in zip(step.slots, step.counts, step.lengths, step.samples, strict=True):
            owner, tokens = self.contexts[slot]
            new, packed = packed[:count], packed[count:]
            tokens[length - count : length] = [self.last_token[slot] if t == LAST_SAMPLED else t for t in new]
            states = digests(owner, tokens[:length])
            every_digest += states[-count:]
            rows.append((slot, length - count, length, samples, tokens, states))
            self.write(slot, length - count, states, samples)
        sampled = []
        for slot, start, length, samples, tokens, states in rows:  # only after every row has written
            self.read(slot, start, states)
            for position in range(length - samples, length):
                poisoned = POISON in tokens[: position + 1]
                sampled.append(-1 if poisoned else predict(states[position], tokens[position]))
                self.last_token[slot] = max(sampled[-1], 0)
        for members, shared in step.groups:
            self.grouped_steps += 1
            assert len({rows[row][-1][shared - 1] for row in members}) == 1
            assert all(shared <= rows[row][1] for row in members)
        scores = {
            score.request: list(zip(every_digest[score.first_token :], score.targets.tolist(), strict=False))
            for score in step.scores
        }
        if rows:
            self.results.append((sampled, scores, self.step_seconds(step)))

    def write(self, slot, start, states, samples):
        if self.limits.seals_pages:
            assert all((position + 1) % PAGE_TOKENS for position in range(len(states) - samples + 1, len(states)))
        for lane, rule in enumerate(self.limits.lanes):
            for position in range(start, len(states) if rule.recent else min(rule.sink, len(states))):
                index, offset = divmod(position, PAGE_TOKENS)
                self.device.setdefault(self.tables[lane, slot, index], {})[offset] = lane, states[position]

    def read(self, slot, start, states):
        for lane, rule in enumerate(self.limits.lanes):
            for position, state in enumerate(states):
                if position < rule.sink or (rule.recent and position > start - rule.recent):
                    index, offset = divmod(position, PAGE_TOKENS)
                    found = self.device.get(self.tables[lane, slot, index], {}).get(offset)
                    assert found == (lane, state), "a page holds other tokens"

    def check_pages(self):
        """Every page is in exactly one state, and has exactly the holders that it is counted for."""
        cache = self.scheduler.cache
        holders = [0] * cache.pool.size, [0] * cache.offload.host.size
        for sequence in self.scheduler.running:
            for page in [page for pages in sequence.pages for page in pages] + sequence.borrowed:
                if page != ABSENT:
                    holders[0][page] += 1
        for transfer in cache.offload.in_flight.values():
            for page, copy in transfer.pages:
                holders[0][page] += 1
                holders[1][copy] += 1
        for tier, pool in enumerate((cache.pool, cache.offload.host)):
            assert pool.holders == holders[tier]
            held = [page for page, count in enumerate(pool.holders) if count]
            assert sorted([*held, *pool.free, *pool.idle, *pool.spare]) == list(range(pool.size))
            assert pool.shared == sum(count > 1 for count in pool.holders)
            assert all(node.pages[tier][lane] == page for page, (node, lane) in pool.entries.items())
            assert {*pool.idle, *pool.spare} == pool.entries.keys() - held

    def drain(self):
        for _ in range(20_000):
            if not self.busy:
                return
            self.step()
        raise AssertionError("some request never ends")
