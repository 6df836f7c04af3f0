"""The kernel tests under NVIDIA's `compute-sanitizer`. None of them captures a graph."""

import os
import re
import shutil

from session import StepError

TILES, MATMUL, ATTENTION = "gpu/test_tiles.py", "gpu/test_matmul.py", "backends/test_attention.py"
LAYERS, SAMPLING = "backends/test_layers.py", "backends/test_sampling.py"
TESTS = {
    # The real tiles, and the sizes that fill none.
    "memcheck": [
        TILES,
        MATMUL,
        LAYERS,
        f"{ATTENTION}::test_odd_sizes_in_narrow_types",
        f"{ATTENTION}::test_dense_blocks_merge_into_causal_attention",
        f"{SAMPLING}::test_the_token_is_the_one_that_the_noise_picks",
        f"{SAMPLING}::test_a_broken_row_gets_no_token_and_harms_no_other",
    ],
    # It is far slower, so it gets one small test of each kernel.
    "racecheck": [
        f"{TILES}::test_prefill_decode_drafts_and_groups",
        f"{ATTENTION}::test_dense_blocks_merge_into_causal_attention",
        f"{LAYERS}::test_fp8_weights",
        f"{LAYERS}::test_norm",
        f"{LAYERS}::test_routing",
        f"{LAYERS}::test_experts",
        f"{MATMUL}::test_sliced_experts_serve_the_tokens_and_nothing_is_read_for_padding",
        f"{SAMPLING}::test_a_broken_row_gets_no_token_and_harms_no_other",
    ],
}
SERVED_VARIANTS = "not cpu and not float32"
FLAGS = {
    # Libraries probe the driver with calls that may fail, and torch raises on the failures that matter.
    "memcheck": ["--padding", 256, "--report-api-errors", "no"],
    # torch's and cuBLAS's kernels. Ours are `_name_kernel`.
    "racecheck": ["--kernel-name-exclude", "regex=^(_Z|[a-z])"],
}
CLEAN_SUMMARY = re.compile(r"(ERROR|RACECHECK) SUMMARY: .*\b0 errors.*")
LOG_CHARACTERS = 4000


def compile_kernels(session):
    """Runs the tests on every core and unwatched, so that the sanitizer's one process finds its kernels compiled."""
    if not session.rehearse:
        find_sanitizer()
    return session.pytest(*TESTS["memcheck"], select=SERVED_VARIANTS)


def sanitize(session, tool):
    if session.rehearse:
        return session.pytest(*TESTS[tool], select=SERVED_VARIANTS)
    log = session.scratch / f"{tool}.log"
    log.write_text("")
    # In torch's cache of memory, an access past the end of a tensor would land inside the same allocation.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", find_sanitizer(), "--tool", tool, *FLAGS[tool]]
    command += ["--error-exitcode", 99, "--launch-timeout", 120, "--show-backtrace", "device", "--log-file", log]
    try:
        counts = session.pytest(*TESTS[tool], select=SERVED_VARIANTS, under=command)
        if not (summary := CLEAN_SUMMARY.search(log.read_text())):
            raise StepError("The sanitizer did not report 0 errors.")
    except StepError as error:
        raise StepError(f"{error}\n{log.read_text()[:LOG_CHARACTERS]}") from None
    return counts | {"summary": summary[0]}


def find_sanitizer():
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if found := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit):
        return found
    raise StepError(f"compute-sanitizer is neither on the PATH nor in {toolkit}. It comes with the CUDA toolkit.")
