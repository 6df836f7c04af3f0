"""Gives grammars their processes in turns, and keeps what they take together within bounds."""

import contextlib
import selectors
import signal
import time
from collections import Counter
from collections.abc import Collection

from ...configs.errors import OctavoError
from ..messages import Request
from .limits import FULL_COMPILE, MASK, MIB, QUICK_COMPILE, TOTAL_BYTES, Budget, usual_mask_seconds
from .matcher import Grammar, Matcher, refusal
from .messages import Compile
from .processes import Forker, Process

AT_ONCE = {FULL_COMPILE: (2, 4), QUICK_COMPILE: (2, 16)}  # compilations: (of one tenant, of all)
SURE_PROCESSES = 8  # a tenant gets so many even when there is already one for each slot
UNUSED_KEPT = 32
REUSED_BYTES = 8 * MIB  # a process that has grown more is not given another grammar
MOST_WAIT_SECONDS = 0.1  # of one step, for its masks
# Beyond the usual time of its masks, a tenant may hold others up for this long at once, and this share of the time.
SPARE_SECONDS, SPARE_SHARE = 0.05, 0.1


class Grammars:
    """For one thread. It makes progress only in `poll` and `wait`."""

    def __init__(self, tokenizer_file: bytes, vocab_size: int, slots: int) -> None:
        """`tokenizer_file` is the content of tokenizer.json, or empty for the stand-in tokenizer."""
        self._vocab_size, self._slots = vocab_size, slots
        self._forker = Forker(tokenizer_file, vocab_size)
        self._selector = selectors.DefaultSelector()
        self._forked: Process | None = None  # ahead of its grammar
        self._served: dict[Process, Grammar] = {}
        self._grammars: dict[tuple[str, str], Grammar] = {}  # by tenant and text, least recently used first
        self._matchers: dict[int, Matcher] = {}
        self._may_start = False  # whether anything has changed that could give a grammar its turn
        self._memory = 0
        self._repaid_at: dict[str, float] = {}  # when each tenant has all of SPARE_SECONDS again

    def open(self, request: Request) -> Matcher:
        assert request.sampling.grammar is not None
        key = request.tenant, request.sampling.grammar
        if key in self._grammars and not self._grammars[key].matchers:
            self._exchange(0)  # its process may have been killed while it was unused
        grammar = self._grammars[key] = self._grammars.pop(key, None) or Grammar(*key, request.priority)
        self._may_start |= grammar.process is None
        matcher = Matcher(grammar, request.id, request.sampling.stop_ids, self._vocab_size)
        self._matchers[request.id] = grammar.matchers[request.id] = matcher
        return matcher

    def release(self, request: int) -> None:
        """A grammar that nobody uses is kept for later, unless it is slow or still has more than a mask to do."""
        if not (matcher := self._matchers.pop(request, None)):
            return
        grammar = matcher.grammar
        del grammar.matchers[request]
        if grammar.first and not grammar.error:
            grammar.calls.append((request, None, ()))
        if not grammar.matchers and not grammar.error:
            self._may_start = True
            if not grammar.first or grammar.slow or grammar.unanswered > 1:
                self._end(grammar)
            else:
                _send(grammar)
                for unused in self._unused()[:-UNUSED_KEPT]:
                    self._end(unused)

    def send(self) -> None:
        """Passes on what the matchers have asked, so that it is computed while the engine does other things."""
        for grammar in self._grammars.values():
            _send(grammar)

    def poll(self, seconds: float = 0) -> None:
        """Starts the compilations whose turn it is, and waits at most `seconds` for any news."""
        if self._may_start:
            if self._exchange(0):  # first, so that no process is used that has died meanwhile
                seconds = 0
            self._start_compilations()
        self._exchange(seconds)

    def wait(self, matchers: Collection[Matcher], alone: bool) -> list[Matcher]:
        """Waits for a step's masks as long as is fair to the other sequences, and returns the matchers that are late.

        `alone` says that there are no others, but for those that may arrive.
        """
        self.send()
        began = now = time.monotonic()
        usual = usual_mask_seconds(self._vocab_size)
        counts = Counter(matcher.grammar.tenant for matcher in matchers if not matcher.grammar.slow)
        spare = {tenant: self._spare_seconds(tenant, now) for tenant in counts}
        waited: dict[str, float] = {}
        late = [matcher for matcher in matchers if not matcher.ready]
        while late:
            tenants = {matcher.grammar.tenant for matcher in late if not matcher.grammar.slow}
            patience = max((counts[tenant] * usual + spare[tenant] for tenant in tenants), default=0)
            if alone and len(late) == len(matchers):
                patience = max(patience, SPARE_SECONDS)
            left = began + min(patience, MOST_WAIT_SECONDS) - now
            news = self._exchange(max(0, left))
            now = time.monotonic()
            waited |= dict.fromkeys(tenants, now - began)
            late = [matcher for matcher in late if not matcher.ready]
            if left <= 0 and (not news or now > began + MOST_WAIT_SECONDS):
                break
        for tenant, seconds in waited.items():
            if (spent := min(seconds - counts[tenant] * usual, spare[tenant])) > 0:
                self._repaid_at[tenant] = max(now, self._repaid_at.get(tenant, 0)) + spent / SPARE_SHARE
        return late

    def close(self) -> None:
        for grammar in list(self._grammars.values()):
            self._end(grammar)
        if self._forked:
            self._forked.close()
        self._forker.close()
        self._selector.close()

    def _spare_seconds(self, tenant: str, now: float) -> float:
        return max(0, SPARE_SECONDS - max(0, self._repaid_at.get(tenant, 0) - now) * SPARE_SHARE)

    def _unused(self) -> list[Grammar]:
        return [grammar for grammar in self._grammars.values() if not grammar.matchers]

    def _start_compilations(self) -> None:
        """Full compilations go to the oldest grammars. Quick ones go to the newest, which so wait for no backlog."""
        self._may_start = False
        started = [grammar for grammar in self._grammars.values() if grammar.process and grammar.matchers]
        held = Counter(grammar.tenant for grammar in started)
        least_urgent = {grammar.tenant: grammar.priority for grammar in sorted(started, key=lambda each: each.priority)}
        for budget, (own, everyones) in AT_ONCE.items():
            compiling = Counter(each.tenant for each in started if each.budget == budget and not each.first)
            queued = [each for each in self._grammars.values() if not each.process and each.budget != budget]
            if budget == QUICK_COMPILE:
                queued.reverse()
            for grammar in sorted(queued, key=lambda each: (held[each.tenant], each.priority)):
                tenant = grammar.tenant
                # A more urgent request may preempt one that has a process, so it must be able to get its own.
                extra = SURE_PROCESSES if grammar.priority < least_urgent.get(tenant, grammar.priority) else 0
                has_room = held[tenant] < SURE_PROCESSES + extra or held.total() < self._slots + extra
                if has_room and compiling[tenant] < own and compiling.total() < everyones:
                    self._compile(grammar, budget)
                    held[tenant] += 1
                    compiling[tenant] += 1

    def _compile(self, grammar: Grammar, budget: Budget) -> None:
        try:
            grammar.process, grammar.budget = self._find_process(grammar.tenant), budget
        except OSError as error:
            self._end(grammar, OctavoError(f"No process could be started for the constraint: {error.strerror}."))
            return
        self._served[grammar.process] = grammar
        grammar.process.send(Compile(grammar.text, budget))

    def _find_process(self, tenant: str) -> Process:
        """Where an unused grammar would soon have to make room, its process saves a fork."""
        if len(unused := self._unused()) >= UNUSED_KEPT:
            for old in unused[: UNUSED_KEPT // 2]:
                if old.tenant == tenant and old.memory <= REUSED_BYTES and not old.unanswered and old.process:
                    process, old.process = old.process, None
                    self._end(old)
                    return process
        process, self._forked = self._forked or Process(self._forker.fork(), self._selector), None
        return process

    def _fork_ahead(self) -> None:
        """After a compilation, so as not to compete with it."""
        with contextlib.suppress(OSError):
            self._forked = self._forked or Process(self._forker.fork(), self._selector)

    def _exchange(self, seconds: float) -> bool:
        """False if there was no news."""
        events = self._selector.select(seconds)
        for process in (key.data for key, _ in events):
            if process is self._forked:  # it has died, since it has nothing to say
                process.close()
                self._forked = None
            else:
                self._receive(self._served[process])
        while self._memory > TOTAL_BYTES:
            self._free_memory()
        return bool(events)

    def _receive(self, grammar: Grammar) -> None:
        process = grammar.process
        assert process
        for answers, memory, grammar.slow in process.exchange():
            self._memory += memory - grammar.memory
            grammar.memory = memory
            for request, answer in answers:
                if request is None:
                    if isinstance(answer[0], str):
                        return self._end(grammar, refusal(answer[0]))
                    grammar.first, self._may_start = answer[0], True
                    self._fork_ahead()
                    continue
                grammar.unanswered -= 1
                if matcher := grammar.matchers.get(request):
                    matcher.receive(answer)
        if (cause := process.ended_by) is None:
            return None
        if not grammar.first and grammar.budget == QUICK_COMPILE and cause in (signal.SIGPROF, signal.SIGABRT):
            return self._stop(grammar)
        return self._end(grammar, _explain(cause, compiled=grammar.first is not None))

    def _free_memory(self) -> None:
        """Ends an unused grammar, or else the largest of the tenant that holds the most."""
        if unused := self._unused():
            self._end(unused[0])
            return
        held: Counter[str] = Counter()
        for grammar in self._grammars.values():
            held[grammar.tenant] += grammar.memory
        largest = max(self._grammars.values(), key=lambda grammar: (held[grammar.tenant], grammar.memory))
        reason = f"the constraints in use need over {TOTAL_BYTES // MIB} MiB, and it is the largest."
        self._end(largest, refusal(reason))

    def _end(self, grammar: Grammar, error: OctavoError | None = None) -> None:
        del self._grammars[grammar.tenant, grammar.text]
        self._stop(grammar)
        grammar.error = error

    def _stop(self, grammar: Grammar) -> None:
        if grammar.process:
            del self._served[grammar.process]
            grammar.process.close()
        self._memory -= grammar.memory
        grammar.process, grammar.memory, self._may_start = None, 0, True


def _send(grammar: Grammar) -> None:
    if grammar.calls and grammar.process:
        grammar.process.send(grammar.calls)
        grammar.calls = []


def _explain(cause: int, compiled: bool) -> OctavoError:
    """Why a grammar's process was ended by this signal."""
    work, budget = ("finding the next tokens", MASK) if compiled else ("compiling it", FULL_COMPILE)
    reasons: dict[int, str] = {
        signal.SIGPROF: f"{work} takes over {budget.seconds} s.",
        signal.SIGABRT: f"{work} needs over {budget.memory // MIB} MiB.",
        signal.SIGSEGV: "it is nested too deeply, or has too long a chain of references or properties.",
    }
    if reason := reasons.get(cause):
        return refusal(reason)
    return OctavoError(f"The constraint's process {f'was ended by signal {cause}' if cause else 'could not run'}.")
