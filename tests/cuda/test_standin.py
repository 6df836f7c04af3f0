"""Each guard of the stand-in fires, on a small program that commits its fault."""

import textwrap

import pytest
from cuda.harness import FORBIDDEN_IN_STEPS, MIB

PRELUDE = """
import contextlib, os, torch, triton, triton.language as tl
from cuda.standin.counters import Counters

@triton.jit
def fill(pointer, VALUE: tl.constexpr):
    tl.store(pointer, VALUE)

counters = Counters(os.environ["CUDA_STANDIN_COUNTERS"])
x, pinned = torch.zeros(64, 64, device="cuda"), torch.zeros(64, 64).pin_memory()
graph, event, other = torch.cuda.CUDAGraph(), torch.cuda.Event(), torch.cuda.Stream()
fill[(1,)](x, 0)
event.record()
"""

# Each statement, and the one guard that it trips.
STEP_FAULTS = {
    "x.copy_(torch.ones(64, 64), non_blocking=True)": "pageable_copies",
    "x.sum().item()": "syncs",
    "torch.cuda.synchronize()": "syncs",
    "fill[(1,)](x, 1)": "module_loads",
    "with contextlib.suppress(RuntimeError): fill[(1, 65536)](x, 0)": "violations",
}

CAPTURE_FAULTS = {
    "torch.cuda.current_stream().synchronize()": "a wait for a stream during a capture",
    "torch.cuda.synchronize()": "a wait for the device during a capture",
    "event.query()": "a wait for an event during a capture",
    "event.wait()": "a graph that waits for an event from outside it",
    "x.copy_(pinned, non_blocking=True)": "a copy to or from the host in a graph",
    "x @ x": "cublasCreate, which allocates, during a capture",
    "with torch.cuda.stream(other): x.add_(1)": "a launch on another stream during a capture",
    "graph.reset()": "a graph destroyed during a capture",
    "fill[(1,)](x, 1)": "a kernel loaded during a capture",
}


@pytest.fixture
def run(tmp_path):
    """Runs a program after the prelude, from a file, where Triton can read its kernel. Its asserts must hold."""

    def program(gpu, text):
        (script := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(text))
        done = gpu.python(script)
        assert done.returncode == 0, done.stderr
        return done

    return program


def violations(log):
    prefix = "CUDA stand-in violation: "
    return [line.removeprefix(prefix) for line in log.splitlines() if line.startswith(prefix)]


def test_each_fault_of_a_step_trips_its_own_guard(stand_in, run):
    program = f"""
        for statement in {list(STEP_FAULTS)}:
            before = counters.read()
            exec(statement)
            print(*(name for name in {FORBIDDEN_IN_STEPS} if counters.since(before)[name]))
    """
    gpu = stand_in()
    assert run(gpu, program).stdout.splitlines() == list(STEP_FAULTS.values())
    with pytest.raises(AssertionError, match="'module_loads': 1"), gpu.guarded_steps():
        run(gpu, "")


def test_each_fault_of_a_capture_is_a_violation(stand_in, run):
    program = f"""
        with torch.cuda.graph(graph):
            x.add_(1)
        for statement in {list(CAPTURE_FAULTS)}:
            with contextlib.suppress(RuntimeError), torch.cuda.graph(faulty := torch.cuda.CUDAGraph()):
                exec(statement)
    """
    assert list(dict.fromkeys(violations(run(stand_in(), program).stderr))) == list(CAPTURE_FAULTS.values())


def test_a_replay_launches_nothing_and_needs_its_memory(stand_in, run):
    program = """
        large = torch.empty(1 << 24, device="cuda")
        with torch.cuda.graph(graph):
            fill[(1,)](large, 0)
        before = counters.read()
        graph.replay()
        x.add_(1)
        assert {name: gain for name, gain in counters.since(before).items() if gain} == {"replays": 1, "launches": 1}
        del large
        torch.cuda.empty_cache()
        with contextlib.suppress(RuntimeError):
            graph.replay()
    """
    assert violations(run(stand_in(), program).stderr) == ["a replay over memory that was freed"]


def test_copies_are_queued_until_the_host_has_seen_them_end(stand_in, run):
    program = """
        for burst in (30, 50, 20):
            for _ in range(burst):
                x.copy_(pinned, non_blocking=True)
            event.record()
            event.synchronize()
    """
    run(gpu := stand_in(), program)
    assert (gpu.counters["pinned_copies"], gpu.counters["most_queued_copies"]) == (100, 50)


def test_device_memory_and_pinning_run_out(stand_in, run):
    program = """
        def fits(mib):
            with contextlib.suppress(torch.OutOfMemoryError):
                return torch.empty(mib << 20, dtype=torch.uint8, device="cuda").is_cuda

        assert fits(400) and not fits(500)
        torch.cuda.empty_cache()
        counters.take_device_memory(100 << 20)
        assert not fits(400)
        buffers = [torch.empty(600 << 10, dtype=torch.uint8) for _ in range(2)]
        errors = [int(torch.cuda.cudart().cudaHostRegister(each.data_ptr(), each.nbytes, 0)) for each in buffers]
        assert errors == [0, 2]
    """
    run(gpu := stand_in(memory_mib=2000, taken_mib=1000, pinnable_mib=1), program)
    assert 400 * MIB < gpu.counters["peak_device_bytes"] < 410 * MIB
    assert gpu.counters["registered_host_bytes"] == 600 << 10


def test_an_old_driver_starts_and_torch_cannot_use_it(stand_in):
    program = """
        import ctypes, torch
        driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        driver.cuDriverGetVersion(ctypes.byref(version))
        print(driver.cuInit(0), version.value, torch.cuda.is_available())
    """
    done = stand_in(driver=12080).python("-c", textwrap.dedent(program))
    assert done.stdout.split() == ["0", "12080", "False"]
    assert "found version 12080" in done.stderr
