import json
import os
from pathlib import Path

import pytest


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    import run

    return run


def test_a_failing_or_hanging_part_does_not_stop_the_rest(driver, tmp_path, monkeypatch):
    def part(code):
        return lambda session: {"step": lambda: session.python("-c", code, capture=True)}

    def hanging(session):
        session.allow(0.5)
        return part("import time; time.sleep(600)")(session)

    session, path = driver.Session(tmp_path, tmp_path, None, rehearse=True), tmp_path / "out" / "gpu.json"
    machine = {"gpu": "a GPU"}
    assert driver.check(session, {"earlier": part("print(1)")}, machine, path) == []
    parts = {"crashing": part("raise SystemExit('the cause')"), "hanging": hanging, "sound": part("print(2)")}
    assert driver.check(session, parts, machine, path) == ["crashing/step", "hanging/step"]

    report = json.loads(path.read_text())
    steps = {name: each["steps"]["step"] for name, each in report["parts"].items()}
    assert report["gpu"] == "a GPU"
    assert (steps["earlier"]["result"], steps["sound"]["result"]) == (1, 2)
    assert "the cause" in steps["crashing"]["error"]
    assert "time ran out" in steps["hanging"]["error"]


FAKE_SANITIZER = """#!/bin/sh
test "$PYTORCH_NO_CUDA_MEMORY_CACHING" = 1 || exit 1
for word; do
    test "$last" = --log-file && echo '{log}' > "$word"
    case "$word" in --junitxml=*) echo '<all><testsuite tests="3" skipped="0"/></all>' > "${{word#*=}}";; esac
    last=$word
done
exit {status}
"""


def sanitizer_steps(driver, folder):
    def tools(session):
        return {name: step for name, step in driver.PARTS["sanitizer"](session).items() if name != "compile"}

    driver.check(driver.Session(folder, folder, None, rehearse=False), {"sanitizer": tools}, {}, folder / "gpu.json")
    steps = json.loads((folder / "gpu.json").read_text())["parts"]["sanitizer"]["steps"]
    return steps["memcheck"], steps["racecheck"]


@pytest.mark.parametrize(
    ("log", "status", "passes"),
    [
        ("ERROR SUMMARY: 0 errors", 0, True),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0, True),
        ("Invalid __global__ read of size 16 bytes", 99, False),
        ("ERROR SUMMARY: 10 errors", 0, False),
        ("Error: Device not supported", 0, False),
        ("ERROR SUMMARY: 0 errors", 1, False),  # a test failed
    ],
)
def test_the_sanitizer_passes_only_with_a_clean_summary(log, status, passes, driver, tmp_path, monkeypatch):
    (tmp_path / "compute-sanitizer").write_text(FAKE_SANITIZER.format(log=log, status=status))
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for step in sanitizer_steps(driver, tmp_path):
        assert step["passed"] == passes
        assert log in (step["result"]["summary"] if passes else step["error"])


def test_a_missing_sanitizer_is_named(driver, tmp_path, monkeypatch):
    for variable in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert all(
        "compute-sanitizer is neither on the PATH" in step["error"] for step in sanitizer_steps(driver, tmp_path)
    )
