"""One grammar's process: compiles it, then computes its sequences' masks. The kernel ends it at a limit.

It receives a `Compile`, then lists of `Call`, and sends `Report`s. Another `Compile` replaces the grammar.
"""

import contextlib
import os
import re
import resource
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ..pipes import frame, unframe
from .limits import FULL_COMPILE, MASK, STACK_BYTES, Budget, usual_mask_seconds
from .messages import Answer, Call, Compile, Mask, Report

YIELD_AFTER_SECONDS = 0.05  # a longer compilation gives way to the engine's threads
SLOW_AFTER_SECONDS = 0.25  # spent on masks, beyond their usual time
REPORT_SECONDS = 0.002  # quick masks travel together
# A fork's first touch of each page is slow, so it compiles this while it waits for its grammar.
WARM_UP = Compile('start: %json {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}', FULL_COMPILE)
# Ten times llguidance's own, which stop at 500 optional properties. Time has a limit of its own here.
PARSER_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)


class Start:
    """The compiled grammar. Its copies share a lexer, which learns as they go, and fails them all at its limits."""

    def __init__(self, grammar: str, tokenizer: LLTokenizer) -> None:
        self._grammar, self._tokenizer = grammar, tokenizer
        self.compile()

    def compile(self) -> None:
        self.matcher = LLMatcher(self._tokenizer, self._grammar, log_level=0, limits=PARSER_LIMITS)
        self.first = self.mask(self.matcher)

    def mask(self, matcher: LLMatcher) -> Mask | str:
        bits, complete = matcher.compute_bitmask(), matcher.is_accepting()
        if matcher.is_error():
            return _reason(matcher.get_error())
        end = self._tokenizer.eos_token  # it, and the ids after it, have no text
        return Mask((bits[: end // 8] + bytes([bits[end // 8] & (1 << end % 8) - 1])).ljust(len(bits), b"\0"), complete)


class State:
    """One sequence's place in the grammar."""

    def __init__(self, start: Start) -> None:
        self._start, self._origin = start, start.matcher
        self._matcher, self._next = start.matcher.deep_copy(), start.first
        self._tokens: list[int] = []

    def answer(self, tokens: Sequence[int], drafts: Sequence[int]) -> Answer:
        if tokens:
            self._next = self._take(list(tokens))
        masks = [self._next]
        for token in drafts:
            if isinstance(mask := masks[-1], str) or not mask.bits[token // 8] >> token % 8 & 1:
                break
            masks.append(self._take([token]))
        if taken := len(masks) - 1:
            del self._tokens[-taken:]
            self._matcher.rollback(taken)
        return masks

    def _take(self, tokens: list[int]) -> Mask | str:
        """A failure may be the doing of a draft or of another sequence, so it counts only with a new lexer."""
        self._tokens += tokens
        self._matcher.consume_tokens(tokens)
        while isinstance(mask := self._start.mask(self._matcher), str):
            if last_try := self._origin is self._start.matcher:
                self._start.compile()
            self._origin, self._matcher = self._start.matcher, self._start.matcher.deep_copy()
            self._matcher.consume_tokens(self._tokens)
            if last_try:
                return self._start.mask(self._matcher)
        return mask


class Matching:
    def __init__(self, pipe: socket.socket, tokenizer: LLTokenizer) -> None:
        self._pipe, self._tokenizer = pipe, tokenizer
        self._sizes = os.open("/proc/self/statm", os.O_RDONLY)
        self._memory_at_start = self._memory() + STACK_BYTES
        self._thread = ThreadPoolExecutor(1)
        self._start: Start | None = None
        self._states: dict[int, State] = {}
        self._excess = 0.0  # seconds that masks have lately taken beyond their usual time
        self._slow = False

    def serve(self) -> None:
        """Returns when the engine hangs up."""
        with contextlib.suppress(OSError):  # if the machine runs out of memory, this process goes first
            Path("/proc/self/oom_score_adj").write_text("1000")
        threading.stack_size(STACK_BYTES)
        self._compile(WARM_UP)
        buffer = bytearray()
        while data := self._pipe.recv(1 << 16):
            buffer += data
            for message in unframe(buffer):
                if isinstance(message, Compile):
                    self._compile(message)
                else:
                    self._answer(message)

    def _compile(self, message: Compile) -> None:
        """In a thread, which has a stack of a known size and a priority of its own."""

        def compile() -> None:
            with _time_limit(message.budget):
                self._start = Start(message.grammar, self._tokenizer)
            if message is not WARM_UP:
                self._report([(None, [self._start.first])])

        self._limit_memory(message.budget)
        thread_id, compiled = self._thread.submit(threading.get_native_id), self._thread.submit(compile)
        if wait([compiled], YIELD_AFTER_SECONDS).not_done and message is not WARM_UP:
            os.setpriority(os.PRIO_PROCESS, thread_id.result(), os.nice(0) + 10)
            self._thread.shutdown()  # a priority cannot be raised again
            self._thread = ThreadPoolExecutor(1)
        compiled.result()
        self._limit_memory(MASK)

    def _answer(self, calls: list[Call]) -> None:
        assert self._start
        states, usual = self._states, usual_mask_seconds(self._tokenizer.vocab_size)
        answers, unreported = [], 0.0
        for request, tokens, drafts in calls:
            if tokens is None:
                states.pop(request, None)
                continue
            began = time.thread_time()
            with _time_limit(MASK):
                if request not in states:
                    states[request] = State(self._start)
                answers.append((request, masks := states[request].answer(tokens, drafts)))
            seconds = time.thread_time() - began
            self._excess, unreported = max(0, self._excess + seconds - usual * len(masks)), unreported + seconds
            if self._excess > SLOW_AFTER_SECONDS and not self._slow:
                self._slow = True
                os.nice(19)
            if unreported > REPORT_SECONDS:
                self._report(answers)
                answers, unreported = [], 0.0
        if answers:
            self._report(answers)

    def _report(self, answers: Sequence[tuple[int | None, Answer]]) -> None:
        self._pipe.sendall(frame(Report(answers, max(0, self._memory() - self._memory_at_start), self._slow)))

    def _memory(self) -> int:
        return int(os.pread(self._sizes, 32, 0).split()[0]) * resource.getpagesize()

    def _limit_memory(self, budget: Budget) -> None:
        wanted, (_, most) = self._memory_at_start + budget.memory, resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (wanted if most == resource.RLIM_INFINITY else min(wanted, most), most))


@contextlib.contextmanager
def _time_limit(budget: Budget) -> Iterator[None]:
    signal.setitimer(signal.ITIMER_PROF, budget.seconds)  # nothing handles SIGPROF, so it ends the process
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)


def _reason(error: str) -> str:
    """Without positions and indented quotations, which refer to a grammar that the caller never saw."""
    first, *others = error.strip().splitlines()
    causes = [line.removeprefix("error:") for line in others if line.startswith("error:")]
    return re.sub(r"^at \d+\(\d+\): ", "", first)[:300] + "".join(causes[-1:])[:200]
