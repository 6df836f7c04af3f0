"""The keys' shares of the queue and of the threads."""

import asyncio
import threading

from hypothesis import given, settings
from hypothesis import strategies as st
from octavo.server.shares import Shares
from octavo.server.threads import Threads
from support.bystander import KEYS, OTHER_KEY, harmless
from support.serving import script, until

COMPLETIONS = "/v1/completions"
QUEUED = {"prompt": "a"} | script("x", pause=1000)


def test_a_key_that_fills_the_queue_gets_no_other_a_429(start):
    with start("--max-num-seqs", 2, "--max-queued-seqs", 6, *KEYS, key="key-one") as server:
        flood = [server.send(COMPLETIONS, QUEUED) for _ in range(8)]  # the idle key's share too
        until(lambda: server.stats()["running"] == 8)
        with harmless(server):
            assert [server.fetch(COMPLETIONS, QUEUED).status for _ in range(20)] == [429] * 20
        until(lambda: server.stats()["running"] == 8)

        others = [server.send(COMPLETIONS, QUEUED, OTHER_KEY) for _ in range(4)]
        until(lambda: server.stats()["running"] == 12)
        assert server.fetch(COMPLETIONS, QUEUED, OTHER_KEY).status == 429

        # Places that the flood gives up are not its own again until it is within its half.
        for connection in flood[:4]:
            connection.close()
        until(lambda: server.stats()["running"] == 8)
        assert server.fetch(COMPLETIONS, QUEUED).status == 429
        for connection in others:
            connection.close()
        until(lambda: server.fetch(COMPLETIONS, {"prompt": "a", "n": 4}).status == 200)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(-6, 6)), min_size=30, max_size=150))
def test_the_total_is_bounded_and_an_equal_share_is_never_refused(changes):
    shares, held = Shares(24), dict.fromkeys("abcd", 0)
    for tenant, amount in changes:
        amount = max(amount, -held[tenant])
        if amount <= 0 or shares.fits(tenant, amount):
            shares.add(tenant, amount)
            held[tenant] += amount
        else:
            assert held[tenant] + amount > 24 / sum(map(bool, held.values()))
            assert sum(held.values()) + amount > 24
        assert shares.total == sum(held.values()) <= 24 + 12 + 8 + 6


def test_a_backlog_of_slow_work_holds_up_only_its_own_key():
    release, started = threading.Event(), []

    def slow(name):
        return lambda: started.append(name) or release.wait(60)

    async def main():
        threads = Threads()
        small = [asyncio.create_task(threads.run("a", 1, slow("a"))) for _ in range(50)]
        large = [asyncio.create_task(threads.run("b", 16 << 20, slow("b"))) for _ in range(50)]
        while len(started) < 5:
            await asyncio.sleep(0.01)
        assert await threads.run("c", 1, lambda: sorted(started)) == ["a", "a", "a", "a", "b"]
        small.pop().cancel()
        release.set()
        assert all(await asyncio.gather(*small, *large))

    asyncio.run(asyncio.wait_for(main(), 30))
