"""No prompt, priority or tenant holds the others up."""

import random
import tracemalloc
from collections import Counter

import pytest
from octavo.configs.sampling import Sampling
from octavo.scheduler import pacing
from octavo.scheduler.roster import ASKING_INTERVAL
from octavo.scheduler.scheduler import Scheduler, SchedulerLimits
from octavo.scheduler.sequence import MOST_OVERTAKEN, Sequence
from octavo.scheduler.tenants import ACTIVE_SECONDS
from support.scheduling import FULL, add, cached, simulate, text
from support.simulation import expected_output

A, B, C = ("a", ""), ("b", ""), ("c", "")


def quick(**limits):
    """For long prompts, where checking every read would take minutes."""
    simulation = simulate(**limits)
    simulation.read = lambda *row: None
    return simulation


def run(simulation, steps):
    for _ in range(steps):
        simulation.step()


def steps_to_start(simulation, prompt, max_tokens=2, **fields):
    """Until the step that samples its first token has been launched."""
    sequence = simulation.scheduler.sequences[add(simulation, prompt, max_tokens, **fields)]
    for steps in range(1, 500):
        simulation.step()
        if sequence.known > len(prompt):
            return steps
    raise AssertionError("it never starts")


def running_by_tenant(simulation):
    return Counter(sequence.owner[0] for sequence in simulation.scheduler.running)


def record_steps(simulation, seconds_for):
    """Returns a list that gets the tokens of each step."""
    sizes = []
    simulation.step_seconds = lambda step: sizes.append(len(step.tokens)) or seconds_for(len(step.tokens))
    return sizes


@pytest.mark.parametrize("fields", [{}, {"priority": -1000}, {"owner": B}, {"owner": B, "priority": 1000}], ids=str)
@pytest.mark.parametrize("long_prompts", [1, 6])
def test_a_short_request_starts_within_two_steps_beside_long_prompts(fields, long_prompts):
    simulation = quick(pages=400)  # three of them fit
    for seed in range(long_prompts):
        add(simulation, text(4000, seed))
    for seed in range(5):
        run(simulation, seed)
        assert steps_to_start(simulation, text(8, 100 + seed), **fields) <= 2


def test_a_long_cached_prompt_counts_as_short():
    simulation = quick(pages=400)
    cached(simulation, text(5000))
    add(simulation, text(4000, seed=1))
    run(simulation, 2)
    assert steps_to_start(simulation, text(5000) + text(20, seed=2)) == 1


def test_only_those_that_share_the_prefix_wait_for_it():
    simulation = quick(pages=400, max_rows=16)
    for question in range(12):
        add(simulation, text(4096) + text(5, seed=question + 1), max_tokens=1)
    run(simulation, 2)
    assert steps_to_start(simulation, text(64) + text(8, seed=50), 1) <= 2  # its part of the prefix is there already
    assert steps_to_start(simulation, text(8, seed=51), 1) <= 2
    simulation.drain()
    assert simulation.scheduler.computed_tokens == 4096 + 12 * 5 + 8 + 8


def test_an_urgent_request_does_not_wait_for_a_prefix_that_is_being_starved():
    simulation = quick(pages=800)
    add(simulation, text(4000), priority=9)
    run(simulation, 1)
    add(simulation, text(9000, seed=1), priority=5)
    assert steps_to_start(simulation, text(400), priority=0) == 1


def test_endless_short_requests_leave_a_long_prompt_about_half_of_the_budget():
    simulation = quick(pages=400, max_rows=32)
    long = add(simulation, text(20 * 256), max_tokens=1)
    for step in range(45):
        for index in range(4):
            add(simulation, text(64, 1 + 4 * step + index), max_tokens=1)
        simulation.step()
    assert long in simulation.finished


def test_a_prompt_that_waits_for_pages_is_overtaken_only_so_often():
    simulation = quick(pages=40, max_rows=16)
    add(simulation, text(100), max_tokens=12)
    run(simulation, 1)
    large = add(simulation, text(1240, seed=1), max_tokens=1)
    for _ in range(2 * MOST_OVERTAKEN):
        add(simulation, text(10, len(simulation.prompts)), max_tokens=10)
        simulation.step()
    assert 10 < list(simulation.finished).index(large) <= MOST_OVERTAKEN + ASKING_INTERVAL


def test_chunks_shrink_beside_a_stream_and_only_there():
    simulation = quick(pages=400, max_tokens=1024)
    sizes = record_steps(simulation, lambda tokens: 0.07 + tokens / 300)  # a 1.7B model on two cores
    cached(simulation, text(3072), max_tokens=1)
    assert sizes == [1024] * 3
    add(simulation, text(20, seed=1), max_tokens=100)
    run(simulation, 3)
    sizes.clear()
    long = add(simulation, text(4000, seed=2), max_tokens=1)
    while long not in simulation.finished:
        simulation.step()
    gaps = [0.07 + tokens / 300 for tokens in sizes if tokens > 1][:-1]
    assert min(gaps) > 0.8 * pacing.GAP_SECONDS and max(gaps) < 1.2 * pacing.GAP_SECONDS


def test_a_first_token_does_not_wait_for_a_whole_chunk_of_another_prompt():
    simulation = quick(pages=400, max_tokens=1024)
    sizes = record_steps(simulation, lambda tokens: tokens / 300)
    add(simulation, text(8000))
    run(simulation, 3)
    assert steps_to_start(simulation, text(8, seed=1), 1) == 1
    run(simulation, 1)
    assert sizes[3] == pytest.approx(300 * pacing.GAP_SECONDS, abs=1)


def test_steps_are_short_while_another_tenant_has_lately_been_active():
    simulation = quick(pages=800, max_tokens=1024)
    sizes = record_steps(simulation, lambda tokens: tokens / 300)
    simulation.scheduler.pacer.token_seconds = 1 / 300
    cached(simulation, text(8), max_tokens=1, owner=B)
    cached(simulation, text(16_000), max_tokens=1, owner=A)
    short = sizes.count(128)
    assert short * 128 / 300 == pytest.approx(ACTIVE_SECONDS, rel=0.1) and set(sizes[1 + short : -1]) == {1024}


def test_tenants_share_the_prompt_tokens_whatever_their_requests_and_priorities():
    simulation = quick(pages=2000, max_rows=32)
    for seed in range(200):
        add(simulation, text(100, seed), max_tokens=1, owner=A, priority=-1)
    long = simulation.scheduler.sequences[add(simulation, text(9000), owner=B, priority=7)]
    run(simulation, 40)
    assert long.computed == pytest.approx(simulation.scheduler.computed_tokens / 2, rel=0.1)
    assert simulation.scheduler.computed_tokens == 40 * 256


def test_tenants_share_the_slots_by_preemption_and_give_them_back():
    simulation = simulate(pages=400, max_rows=12)
    for _ in range(64):
        add(simulation, text(20), max_tokens=60, owner=A, priority=-1)
    run(simulation, 3)
    assert running_by_tenant(simulation) == {"a": 12}
    assert steps_to_start(simulation, text(8), 20, owner=C) == 1
    for _ in range(8):
        add(simulation, text(20), max_tokens=12, owner=B)
    run(simulation, 8)
    assert running_by_tenant(simulation) == {"a": 6, "b": 5, "c": 1}
    run(simulation, 35)
    assert running_by_tenant(simulation) == {"a": 12}
    assert simulation.scheduler.preemptions == 6
    simulation.drain()
    for request, output in simulation.outputs.items():
        assert output == expected_output(simulation.owners[request], simulation.prompts[request], Sampling(len(output)))


@pytest.mark.parametrize("fields", [{"owner": B}, {"owner": A, "priority": -1}], ids=str)
@pytest.mark.parametrize(
    "limits", [{"pages": 64, "max_rows": 16}, {"pages": 400, "max_rows": 4}], ids=["pages", "slots"]
)
def test_another_tenant_or_a_higher_priority_preempts_for_what_it_lacks(fields, limits):
    simulation = quick(**limits)
    for seed in range(40):
        add(simulation, text(200, seed), max_tokens=200, owner=A)
    run(simulation, 12)
    before = simulation.scheduler.preemptions
    assert steps_to_start(simulation, text(230, seed=99), **fields) <= 2
    assert 1 <= simulation.scheduler.preemptions - before <= 2


def test_an_equal_of_the_same_tenant_preempts_nobody():
    simulation = simulate(max_rows=2)
    for seed in range(6):
        add(simulation, text(30, seed), max_tokens=20)
        simulation.step()
    simulation.drain()
    assert simulation.scheduler.preemptions == 0


def test_a_request_for_most_of_the_pool_is_not_starved_by_another_tenant():
    simulation = quick(pages=40, max_rows=16)
    large = None
    for step in range(400):
        add(simulation, text(40, step), max_tokens=10, owner=A)
        simulation.step()
        if step == 20:
            large = add(simulation, text(1150), max_tokens=60, owner=B)
    assert large in simulation.finished


def test_a_request_for_most_of_the_pool_is_not_starved_by_many_light_tenants():
    simulation = quick(pages=40, max_rows=16)
    for step in range(150):
        add(simulation, text(40, step), max_tokens=6, owner=(f"light {step % 12}", ""))
        simulation.step()
        if step == 20:
            large = add(simulation, text(1200), max_tokens=1, owner=B)
    assert large in simulation.finished


@pytest.mark.parametrize("owner", [A, B, C])
def test_short_requests_pass_one_that_waits_for_an_older_sequence_to_end(owner):
    simulation = quick(pages=100, max_rows=16)
    add(simulation, text(1800), max_tokens=600, owner=A)
    run(simulation, 10)
    add(simulation, text(1800, seed=1), owner=B)
    assert max(steps_to_start(simulation, text(8, seed), 1, owner=owner) for seed in range(2 * MOST_OVERTAKEN)) == 1


def test_a_slot_that_is_kept_for_a_blocked_tenant_keeps_no_third_one_out():
    simulation = quick(pages=100, max_rows=16)
    add(simulation, text(400), max_tokens=500, owner=C)
    for seed in range(64):
        add(simulation, text(90, seed), max_tokens=60, owner=A)
    run(simulation, 10)
    add(simulation, text(2500), owner=B)
    run(simulation, 5)
    assert steps_to_start(simulation, text(8, seed=99), owner=C) == 1


def test_a_claim_counts_a_shared_prefix_once():
    simulation = quick(pages=200, max_rows=32, max_tokens=1024)
    for seed in range(20):
        add(simulation, text(4096) + text(40, seed + 1), max_tokens=20)
    run(simulation, 8)
    assert steps_to_start(simulation, text(4096) + text(500, seed=99), priority=-1) <= 2
    assert 0 < simulation.scheduler.preemptions <= 3


def test_a_sequence_that_is_taken_out_and_put_back_keeps_its_place():
    simulation = quick(pages=400, max_rows=2)
    for seed in range(200):
        add(simulation, text(20, seed), max_tokens=50)
    run(simulation, 5)
    scheduler = simulation.scheduler
    scheduler.abort((sequence := scheduler.running[0]).id)
    scheduler.add(sequence)
    run(simulation, 1)
    assert sequence in scheduler.running


def test_with_no_cache_a_slot_is_not_taken_from_a_long_prompt():
    simulation = quick(pages=400, max_rows=3, prefix_caching=False)
    for length in (10, 11, 8000):
        long = add(simulation, text(length, length), max_tokens=200 if length < 100 else 1, owner=A)
    for seed in range(12):
        run(simulation, 3)
        add(simulation, text(8, seed), max_tokens=1, owner=B)
    assert long in simulation.finished


def test_when_pages_run_out_the_tenant_with_the_most_gives_way():
    simulation = quick(pages=48, max_rows=16)
    for seed in range(30):
        add(simulation, text(20, seed), max_tokens=300, owner=A, priority=-5)
    run(simulation, 2)
    light = [add(simulation, text(20, seed), max_tokens=200, owner=B) for seed in range(2)]
    run(simulation, 215)
    assert set(light) <= simulation.finished.keys() and simulation.scheduler.preemptions > 8


def test_flooding_tenants_finish_alike_with_few_preemptions():
    simulation, dice = quick(pages=100, max_rows=12), random.Random(0)
    for seed in range(600):
        owner = [A, A, A, A, B, C][seed % 6]
        add(simulation, text(dice.randrange(20, 400), seed), dice.randrange(5, 60), owner=owner)
    run(simulation, 500)
    finished = Counter(simulation.owners[request] for request in simulation.finished)
    assert max(finished.values()) < 1.4 * min(finished.values()) and len(finished) == 3
    assert simulation.scheduler.preemptions < 0.2 * finished.total()


def test_waiting_choices_do_not_copy_their_prompt():
    scheduler = Scheduler(SchedulerLimits(FULL, pages=5000, max_rows=8, max_tokens=256))
    prompts, sampling = [text(131_000, seed) for seed in range(2)], Sampling(1, stop_ids=tuple(range(1024)))
    tracemalloc.start()
    for request in range(1024):
        scheduler.add(Sequence(request, prompts[request // 512], sampling))
    scheduler.schedule()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 << 20, "a copy for each is over 500 MiB"
