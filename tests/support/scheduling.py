"""Short ways to put requests through a simulated device."""

import random

from octavo.configs.retention import Retention
from octavo.configs.sampling import Sampling
from octavo.scheduler.scheduler import SchedulerLimits
from octavo.scheduler.sequence import Sequence
from support.simulation import Simulation, expected_output

FULL = (Retention(),)


def text(length, seed=0):
    return random.Random(seed).choices(range(10, 1000), k=length)


def simulate(pages=64, host_pages=0, lanes=FULL, max_rows=8, max_tokens=256, **limits):
    return Simulation(SchedulerLimits(lanes, pages, max_rows, max_tokens, **limits), host_pages, depth=2, seed=0)


def add(simulation, prompt, max_tokens=2, **fields):
    simulation.add(Sequence(request := len(simulation.prompts), prompt, Sampling(max_tokens), **fields))
    return request


def cached(simulation, prompt, max_tokens=2, **fields):
    request = add(simulation, prompt, max_tokens, **fields)
    simulation.drain()
    assert simulation.outputs[request] == expected_output(simulation.owners[request], prompt, Sampling(max_tokens))
    return simulation.cached[request]
