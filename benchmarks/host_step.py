"""The host's work on the real CUDA stack, over the stand-in for the driver (docs/stand-in.md): `make bench-host`.

A step's time is all that the engine's process does: scheduling, planning, staging, torch's and Triton's calls,
digesting and pickling the result. The stand-in's calls return at once, so a real driver's share is not in it.
"""

import gc
import pickle
import statistics
import tempfile
import time

import psutil
from cuda.harness import CONFIGS, DEEPSEEK, LLAMA, UNCHECKED, StandIn
from cuda.steps import Steps
from cuda.traffic import complete

STEPS, STARTS = 600, 3

# The arguments of `Steps.decoding`, and the tokens of the fresh prompt that joins each step.
CASES = {
    "256 rows, separate prompts": ({"rows": 256}, 0),
    "256 rows, one shared 8K prefix": ({"rows": 256, "shared_tokens": 8192}, 0),
    "256 rows, penalized": ({"rows": 256, "penalty": 1.1}, 0),
    "250 rows and a 40-token prompt": ({"rows": 250}, 40),
}


def time_steps(model: str) -> dict[str, str]:
    """Runs over the stand-in. Returns the figures of each case."""
    steps, figures = Steps(model), {}
    gc.freeze()  # as the engine's own process does
    for label, (decoding, prompt_tokens) in CASES.items():
        with steps.decoding(**decoding):
            before, times = steps.counters.read(), []
            for prompt in [steps.tokens(prompt_tokens) for _ in range(STEPS)]:
                start = time.perf_counter()
                if prompt:
                    steps.submit(prompt)
                pickle.dumps(steps.engine.step())
                times.append(1000 * (time.perf_counter() - start))
            launches = steps.counters.since(before)["launches"] / STEPS
        mean, p99 = statistics.mean(times), statistics.quantiles(times, n=100)[98]
        figures[label] = f"mean {mean:.2f} ms, p99 {p99:.2f} ms, {launches:.1f} launches outside graphs"
    return figures


def start_cpu_seconds(gpu: StandIn, model: str) -> float:
    """Of all the server's processes, from its launch to its first token."""
    with gpu.server(model, *UNCHECKED) as server:
        complete(server, "Hello")
        front = psutil.Process(server.process.pid)
        spent = [process.cpu_times() for process in (front, *front.children(recursive=True))]
    return sum(each.user + each.system + each.children_user + each.children_system for each in spent)


def main() -> None:
    for name in (LLAMA, DEEPSEEK):
        with tempfile.TemporaryDirectory() as folder:
            gpu, model = StandIn(folder), str(CONFIGS / name)
            gpu.variables["GOMP_SPINCOUNT"] = "2000"  # as the front sets it for that process
            for label, figures in gpu.call(time_steps, model).items():  # also fills Triton's cache
                print(f"{name}, {label}: {figures}", flush=True)
            seconds = statistics.median(start_cpu_seconds(gpu, model) for _ in range(STARTS))
            print(f"{name}, warm start with --no-self-check: {seconds:.1f} s of CPU time, the median of {STARTS}")


if __name__ == "__main__":
    main()
