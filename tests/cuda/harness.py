"""Runs servers and scripts over the stand-in, in processes of their own, and holds them to its guards."""

import contextlib
import inspect
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from cuda.standin import build
from cuda.standin.counters import Counters
from support.serving import Server, ended, environment, until

TESTS = Path(__file__).parents[1]
CONFIGS = TESTS / "gpu" / "configs"
LLAMA, DEEPSEEK = "Llama-3.1-8B", "DeepSeek-V2-Lite"
MIB = 1 << 20
H100 = {"memory_mib": 81079, "capability": 90, "multiprocessors": 132}
RTX_4090 = {"memory_mib": 24080, "capability": 89, "multiprocessors": 128}
DUMMY = ("--load-format", "dummy")
UNCHECKED = (*DUMMY, "--no-self-check")
SMALL_POOL_TOKENS = 1 << 16
SMALL_TIERS = ("--kv-cache-tokens", SMALL_POOL_TOKENS, "--host-cache-gb", 1)  # for a model of two layers
FORBIDDEN_IN_STEPS = ("violations", "pageable_copies", "syncs", "module_loads")


class StandIn:
    """One machine. Each keyword sets a CUDA_STANDIN_* variable, and all its processes share its counters."""

    def __init__(self, folder, **card):
        self.card, self.counters = H100 | card, Counters(Path(folder, "counters"))
        settings = self.card | {"counters": self.counters.path}
        self.variables = {f"CUDA_STANDIN_{name.upper()}": str(value) for name, value in settings.items()}
        self.variables |= build.variables() | {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": None}

    def python(self, *arguments):
        """The finished process, which may import from tests/."""
        variables = environment(**self.variables, PYTHONPATH=str(TESTS))
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)

    def call(self, function, *arguments):
        """The result of a module's function, called over the stand-in. Arguments and result must be plain data."""
        found = f"runpy.run_path({inspect.getfile(function)!r})[{function.__name__!r}]"
        done = self.python("-c", f"import json, runpy; print(json.dumps({found}(*{arguments!r})))")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def server(self, model, *flags, **options):
        return Server(model, *flags, **self.variables | options)

    @contextlib.contextmanager
    def guarded_server(self, model, *flags):
        """A server that must pass every guard from its start to its shutdown, which comes when the block ends."""
        with self.server(model, *UNCHECKED, *flags) as server:
            assert (server.stats()["device"], server.stats()["backend"]) == ("Stand-in GPU", "triton")
            if "gpus" in self.card:  # no collective waits here, so other ranks may be capturing until a first step
                assert server.fetch("/v1/completions", {"prompt": [1], "max_tokens": 1}).status == 200
            with self.guarded_steps():
                yield server
            processes = psutil.Process(server.process.pid).children(recursive=True)
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(120) == 0, server.log
            until(lambda: all(map(ended, processes)))
            assert self.counters["violations"] == 0, server.log

    @contextlib.contextmanager
    def guarded_steps(self):
        before = self.counters.read()
        yield
        gained = self.counters.since(before)
        found = {name: gained[name] for name in FORBIDDEN_IN_STEPS if gained[name]}
        assert not found, f"Steps made {found}"

    def wait_for_the_host_tier(self, server):
        """A tier of a given size is pinned in the background, on each GPU's rank."""
        stats = server.stats()
        planned = stats["host_pages"] * stats["page_bytes"] * self.card.get("gpus", 1)
        until(lambda: self.counters["registered_host_bytes"] == planned)

    def refusal(self, model, *flags):
        """The log of a start that must stop by itself, with no traceback and no violation."""
        with self.server(model, *flags, wait=False) as server:
            until(lambda: server.process.poll() is not None or "Serving on" in server.log, 600)
            assert server.process.poll(), server.log
            assert not self.counters.read().get("violations"), server.log
            return server.log
