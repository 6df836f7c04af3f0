"""What is shared, who goes first, and what is kept."""

import pytest
from octavo.configs.retention import Retention
from octavo.configs.sampling import Sampling
from octavo.scheduler.drafts import Drafter
from octavo.scheduler.groups import find_groups
from octavo.scheduler.queue import HEAD_START
from octavo.scheduler.sequence import Sequence
from support.scheduling import add, cached, simulate, text


def test_a_burst_on_a_cold_prefix_computes_it_once():
    simulation = simulate(pages=400, max_rows=64, max_tokens=2048)
    simulation.read = lambda *row: None  # 64 times 8K checks a step would take minutes
    for question in range(64):
        add(simulation, text(8192) + text(5, seed=question + 1), max_tokens=1)
    simulation.drain()
    assert simulation.scheduler.computed_tokens == 8192 + 64 * 5


def test_a_burst_also_computes_once_the_part_of_a_page_that_its_prefix_ends_in():
    simulation = simulate(pages=200, max_rows=16, max_tokens=1024)
    for question in range(16):
        add(simulation, [*text(1500), 1000 + question, *text(29, seed=1)], max_tokens=1)
    simulation.drain()
    assert simulation.scheduler.computed_tokens == 1500 + 16 * 30


def test_small_bursts_do_not_hold_up_admission():
    simulation = simulate(pages=200, max_rows=16, max_tokens=1024)
    for request in range(16):
        add(simulation, text(48, seed=request // 2) + text(10, seed=100 + request))
    simulation.step()
    assert len(simulation.scheduler.running) == 16


def test_pages_of_the_same_step_do_not_hide_a_cached_start():
    simulation = simulate(max_tokens=1024)
    cached(simulation, text(20) + text(40, seed=1))
    requests = [add(simulation, [*text(20), 1000 + question, *text(40, seed=2)]) for question in range(6)]
    simulation.drain()
    assert [simulation.cached[request] for request in requests] == [20] * 6


@pytest.mark.parametrize(("length", "common", "hit"), [(100, 100, 99), (64, 64, 63), (100, 45, 45), (100, 1, 1)])
def test_a_hit_runs_to_the_token_and_leaves_one(length, common, hit):
    simulation = simulate()
    assert cached(simulation, text(length)) == 0
    assert cached(simulation, text(common) + text(length - common, seed=1)) == hit


def test_the_next_turn_reuses_generated_tokens():
    simulation = simulate()
    cached(simulation, text(50), max_tokens=30)
    assert cached(simulation, text(50) + simulation.outputs[0] + text(9)) == 50 + 29


@pytest.mark.parametrize("other", [("a", "pepper"), ("b", "salt"), ("asalt", "")])
def test_tenants_and_salts_share_nothing_in_any_tier(other):
    simulation = simulate(pages=8, host_pages=64)
    for _ in range(2):
        assert cached(simulation, text(200), owner=("a", "salt")) in (0, 199)
        assert cached(simulation, text(200), owner=other) == 0
        simulation.scheduler.cache.forget_tenant(other[0])
    assert other[0] == "a" or simulation.scheduler.host_hit_tokens


def test_two_host_hits_that_together_exceed_the_pool_both_end():
    simulation = simulate(pages=8, host_pages=64)
    for seed in range(3):
        cached(simulation, text(200, seed))
    requests = [add(simulation, text(200, seed)) for seed in range(2)]
    simulation.drain()
    assert min(simulation.cached[request] for request in requests) >= 192


def test_a_preempted_sequence_comes_back_from_the_host():
    computed = []
    for host_pages in (64, 0):
        simulation = simulate(pages=12, host_pages=host_pages)
        for seed in range(2):
            add(simulation, text(120, seed), max_tokens=250)
        simulation.drain()
        assert simulation.scheduler.preemptions
        computed.append(simulation.scheduler.computed_tokens)
    assert computed[0] <= 2 * 370 < computed[1]


def test_a_long_host_hit_does_not_wait_for_the_running_rows_to_end():
    simulation = simulate(pages=400, host_pages=800, max_rows=40, max_tokens=2048)
    simulation.read, simulation.copy_chance = lambda *row: None, 1
    for seed in range(4):
        cached(simulation, text(6000, seed))
    for row in range(32):  # one of them takes a page at every step
        add(simulation, text(1 + row, 10 + row), max_tokens=120)
    simulation.step()
    returning = add(simulation, text(6000), max_tokens=1)
    while returning not in simulation.finished:
        simulation.step()
    assert len(simulation.scheduler.running) == 32


def test_recomputing_is_chosen_when_it_is_quicker():
    simulation = simulate(pages=8, host_pages=64)
    for seed in range(2):
        cached(simulation, text(250, seed))
    offload = simulation.scheduler.cache.offload
    offload.page_seconds, offload.token_seconds = 1.0, 0.001
    assert cached(simulation, text(250)) == 0


def test_a_long_prompt_waits_for_room_and_causes_no_preemption_loop():
    simulation = simulate(pages=40, max_tokens=32)
    add(simulation, text(1100), max_tokens=60)
    add(simulation, text(600, seed=1))
    simulation.drain()
    assert simulation.scheduler.preemptions == 0


def test_a_windowed_sequence_stops_growing():
    simulation, held = simulate(lanes=(Retention(recent=64),), max_tokens=16), []
    add(simulation, text(100), max_tokens=900)
    while simulation.busy:
        simulation.step()
        held.append(64 - simulation.scheduler.cache.pool.available)
    assert max(held) == 3


def test_cached_prompts_go_first_but_starve_nobody():
    simulation = simulate(max_rows=1)
    cached(simulation, text(200))
    cold = add(simulation, text(200, seed=1))
    for _ in range(3 * HEAD_START):
        add(simulation, text(200), max_tokens=1)
    simulation.drain()
    assert 1 < list(simulation.finished).index(cold) <= HEAD_START + 1


def test_priority_orders_admission_and_preemption():
    simulation = simulate(pages=10, max_rows=2)
    late, _, urgent = (add(simulation, text(60, seed), 200, priority=rank) for seed, rank in enumerate([5, 0, -5]))
    simulation.drain()
    assert list(simulation.finished)[::2] == [urgent, late]


def test_groups_take_the_division_that_saves_most():
    system, first, second = ([object() for _ in range(pages)] for pages in (4, 50, 50))
    paths = [system + first, system + second, system + first, [object()] * 9, system + second[:40], system[:3]]
    found = sorted((rows.tolist(), tokens) for rows, tokens in find_groups(paths, min_saving=0))
    assert found == [([0, 2], 54 * 32), ([1, 4], 44 * 32)]
    [(rows, tokens)] = find_groups([system + first[:1], system + first[:1], system, system], min_saving=0)
    assert (len(rows), tokens) == (4, 4 * 32)
    assert find_groups(paths, min_saving=54 * 32 + 1) == []


def test_drafts_back_off_by_acceptance_cost_and_load():
    drafter, sequence = Drafter(max_rows=2), Sequence(0, text(50) + text(20), Sampling(1000))
    drafter.observe(sequence, 1)
    assert drafter.counts([sequence]) == [7]
    assert drafter.draft(sequence, 7).tolist() == text(27)[20:]
    assert drafter.counts([sequence] * 3) == []

    drafter.time_step(rows=1, drafts=0, seconds=1)
    for _ in range(50):
        drafter.time_step(rows=1, drafts=7, seconds=8)
    assert drafter.counts([sequence]) == []

    drafter = Drafter(max_rows=2)
    for surprise in range(100):  # two tokens recur, and what follows them never does
        for token in (1, 2, 2000 + surprise):
            sequence.tokens.append(token)
            drafter.observe(sequence, 1)
    sequence.tokens.extend([1, 2])
    drafter.observe(sequence, 2)
    assert sequence.echo_length == 2
    assert drafter.counts([sequence]) == []
