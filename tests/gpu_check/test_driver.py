import json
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
