"""Steps of known shapes, on an engine in this process, which must be running over the stand-in."""

import contextlib
import itertools
import os
import random

import torch
from cuda.standin.counters import Counters
from octavo.configs.errors import OctavoError
from octavo.configs.sampling import Sampling
from octavo.configs.settings import EngineSettings
from octavo.engine.engine import Engine
from octavo.engine.messages import Request


class Steps:
    """Its rows decode until they are aborted. More than 16 of them never draft."""

    def __init__(self, model):
        self.engine = Engine(EngineSettings(model=str(model), load_format="dummy", self_check=False, host_cache_gb=0))
        self.counters = Counters(os.environ["CUDA_STANDIN_COUNTERS"])
        self._ids, self._first_tokens, self._dice = itertools.count(), itertools.count(2000), random.Random(0)

    def tokens(self, count):
        """A first token that makes it a cache miss, then 1,200 kinds, so that a long prompt repeats some."""
        return [next(self._first_tokens), *self._dice.choices(range(1, 1200), k=count)][:count]

    def submit(self, prompt, max_tokens=1, penalty=1.0):
        sampling = Sampling(max_tokens, temperature=0.7, top_p=0.9, repetition_penalty=penalty, stop_ids=[63])
        self.engine.submit(Request(request := next(self._ids), prompt, sampling))
        return request

    @contextlib.contextmanager
    def decoding(self, rows, shared_tokens=0, penalty=1.0):
        """In the block, every step decodes that many rows, whose own prompts have 50 to 1,500 tokens."""
        prefix = self.tokens(shared_tokens)
        prompts = [prefix + self.tokens(self._dice.randrange(50, 1500)) for _ in range(rows)]
        requests = [self.submit(prompt, 10_000, penalty) for prompt in prompts]
        while len(self.engine.step().tokens) < rows:
            pass
        yield
        assert self.engine.stats().preemptions == 0
        for request in requests:
            self.engine.abort(request)
        self.finish()

    def finish(self):
        while self.engine.busy:
            self.engine.step()

    def count_one_step(self):
        """What the next step adds to each counter, and the tokens that it scheduled."""
        before, computed = self.counters.read(), self.engine.stats().computed_tokens
        self.engine.step()
        return self.counters.since(before) | {"tokens": self.engine.stats().computed_tokens - computed}


def count_steps(model):
    """The counts of three kinds of step, by name."""
    steps, counts = Steps(model), {}
    with steps.decoding(250):
        counts["decoding"] = steps.count_one_step()
        steps.submit(steps.tokens(40))
        counts["mixed"] = steps.count_one_step()
    for _ in range(36):
        steps.submit(steps.tokens(220))
    counts["prompts"] = steps.count_one_step()
    steps.finish()
    steps.engine.close()
    return counts | {"violations": steps.counters["violations"]}


def error_of_a_step_with_no_memory(model):
    """The message for the user, or None if the step ran."""
    steps = Steps(model)
    torch.cuda.empty_cache()
    steps.counters.take_device_memory(torch.cuda.mem_get_info()[0])
    steps.submit(steps.tokens(8000))
    try:
        steps.finish()
    except OctavoError as error:
        return str(error)
    return None
