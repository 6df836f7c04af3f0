"""The first token of a 2,000-token prompt from each tier, and the index's speed at two sizes."""

import random
import statistics
import sys
import time

from octavo.configs.retention import Retention
from octavo.configs.sampling import Sampling
from octavo.configs.settings import EngineSettings
from octavo.engine.engine import Engine
from octavo.engine.messages import Request
from octavo.scheduler.scheduler import Scheduler, SchedulerLimits
from octavo.scheduler.sequence import Sequence

ROUNDS = 5


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(100, 30_000), k=length)


def first_token(model: str) -> None:
    engine = Engine(EngineSettings(model=model, kv_cache_tokens=2048, host_cache_gb=1))

    def milliseconds(seed: int) -> float:
        request = Request(seed, prompt(seed, 2000), Sampling(1))
        start = time.perf_counter()
        [end] = [time.perf_counter() for outputs in engine.run([request]) if outputs.tokens]
        return 1000 * (end - start)

    cold, device = zip(*[(milliseconds(seed), milliseconds(seed)) for seed in range(ROUNDS + 1)], strict=True)
    host = [milliseconds(seed) for seed in range(ROUNDS)]
    print(f"{engine.stats().host_hit_tokens} tokens came from the host tier")
    for tier, times in (("cold", cold), ("device tier", device), ("host tier", host)):
        print(f"first token, {tier}: {statistics.median(times):.1f} ms")


def index_speed(pages: int) -> None:
    scheduler = Scheduler(SchedulerLimits((Retention(),), pages, max_rows=1, max_tokens=1024))

    def microseconds(seed: int) -> float:
        sequence = Sequence(0, prompt(seed, 320), Sampling(1))
        start = time.perf_counter()
        scheduler.add(sequence)
        scheduler.schedule()
        scheduler.commit([0])
        return 1e6 * (time.perf_counter() - start)

    full = pages // 10
    evicting = [microseconds(seed) for seed in range(full + 500)][full:]
    matching = [microseconds(seed) for seed in range(full, full + 500)]
    print(
        f"{pages} cached pages, a 10-page request: {statistics.median(matching):.0f} us if it hits, "
        f"{statistics.median(evicting):.0f} us if it evicts"
    )


if __name__ == "__main__":
    first_token(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
    index_speed(20_000)
    index_speed(200_000)
