"""Seeded storms of arrivals, aborts, preemptions, evictions and late or failing copies."""

import os
import random

import pytest
from octavo.configs.retention import Retention
from octavo.configs.sampling import Sampling
from octavo.scheduler.scheduler import SchedulerLimits
from octavo.scheduler.sequence import Sequence
from support.simulation import POISON, Simulation, digests, expected_output

SEEDS = int(os.environ.get("STORM_SEEDS", "80"))
LONGEST = 330
LANES = [
    (Retention(),),
    (Retention(),),
    (Retention(recent=40),),
    (Retention(), Retention(recent=4)),
    (Retention(4, 60), Retention(4, 100)),
    (Retention(), Retention(sink=1, recent=0)),
]


def storm(seed, copies_wait=True):
    dice = random.Random(seed)
    lanes, max_tokens = dice.choice(LANES), dice.choice([8, 33, 100, 512])
    least = sum(lane.peak_pages(LONGEST, max_tokens) for lane in lanes)
    limits = SchedulerLimits(
        lanes,
        pages=least + dice.choice([0, 3, least, 4 * least]),
        max_rows=dice.choice([1, 3, 8]),
        max_tokens=max_tokens,
        prefix_caching=dice.random() < 0.9,
        min_shared_reads=0 if lanes[0].is_full else None,
        max_draft_rows=dice.choice([0, 8]),
        seals_pages=not lanes[-1].recent,
    )
    host_pages = dice.choice([0, 2, least, 200]) if limits.prefix_caching else 0
    simulation = Simulation(limits, host_pages, dice.choice([1, 2]), seed, dice.choice([0, 0, 0.3, 1]))
    if not copies_wait:  # only a copy that succeeds beside an overlapped step can show the fault
        simulation = Simulation(limits, 200 * limits.prefix_caching, 2, seed, copies_wait=False)
    token_seconds = dice.choice([0, 1e-3, 1e-1])
    simulation.step_seconds = lambda step: token_seconds * len(step.tokens)
    scheduler, histories, samplings, aborted = simulation.scheduler, [], {}, set()
    documents = [dice.choices(range(5), k=260) for _ in range(3)]

    for request in range(24):
        base = dice.choice([*documents, *(simulation.prompts[r] + simulation.outputs[r] for r in histories[-2:])])
        prompt = base[: dice.choice([1, 32, 64, 160, 260, dice.randrange(1, 260)])]
        prompt += dice.choices(range(5), k=dice.choice([0, 0, 3, 20])) + [POISON] * (dice.random() < 0.04)
        samplings[request] = Sampling(
            dice.choice([0, 1, 5, 40, min(100, LONGEST - len(prompt))]),
            stop_ids=dice.choice([(), (6,)]),
            prompt_logprobs=dice.choice([None, None, None, 0]),
        )
        owner = dice.choice([("a", "")] * 4 + [("a", "salt"), ("b", ""), ("b", ""), ("c", "")])
        simulation.add(Sequence(request, prompt, samplings[request], owner, dice.choice([0, 0, 0, -1])))
        histories.append(request)
        for _ in range(dice.choice([0, 0, 1, 3, 20])):
            simulation.step()
            if dice.random() < 0.03 and scheduler.sequences:
                aborted.add(victim := dice.choice(list(scheduler.sequences)))
                scheduler.abort(victim)
            if dice.random() < 0.03 and scheduler.running:  # as for a grammar's mask that is late
                scheduler.abort((late := dice.choice(scheduler.running)).id)
                scheduler.add(late)
            if dice.random() < 0.01:
                scheduler.cache.forget_tenant("a")
    simulation.drain()

    assert simulation.finished.keys() == samplings.keys() - aborted
    for request, sampling in samplings.items():
        owner, prompt, output = (part[request] for part in (simulation.owners, simulation.prompts, simulation.outputs))
        if POISON in prompt and sampling.max_tokens:
            assert not output
            assert simulation.finished.get(request, "error") == "error"
            continue
        expected = expected_output(owner, prompt, sampling)
        assert output == (expected[: len(output)] if request in aborted else expected)
        if sampling.prompt_logprobs is not None and request not in aborted:
            assert simulation.scored[request] == list(zip(digests(owner, prompt), prompt[1:], strict=False))

    assert scheduler.cache.pool.available == limits.pages
    for node in list(scheduler.cache.index.tenants.subtree())[1:]:
        assert not node.pins
        assert node.children or max(map(max, node.pages)) >= 0, "an empty node stays in the index"
    return simulation


def test_no_leak_no_stall_and_no_wrong_page(monkeypatch):
    monkeypatch.setattr("octavo.scheduler.sequence.MOST_OVERTAKEN", 2)  # or no request of a storm would be overdue
    monkeypatch.setattr("octavo.scheduler.roster.ASKING_INTERVAL", 3)
    seen = set()
    for seed in range(SEEDS):
        try:
            simulation = storm(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        scheduler = simulation.scheduler
        events = {
            "preemption": scheduler.preemptions,
            "host hit": scheduler.host_hit_tokens,
            "group": simulation.grouped_steps,
            "accepted draft": scheduler.drafter.accepted,
            "rejected draft": scheduler.drafter.drafted - scheduler.drafter.accepted,
        }
        seen |= {event for event, count in events.items() if count}
    assert seen == events.keys()


def test_the_storms_catch_copies_that_do_not_wait_for_compute():
    with pytest.raises(AssertionError, match="a page holds other tokens"):
        for seed in range(SEEDS):
            storm(seed, copies_wait=False)
