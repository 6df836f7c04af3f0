"""`make gpu-check`: runs the parts on this machine's GPU, and keeps one JSON report for each GPU model.

It needs no network, and Octavo need not be installed. Everything that touches the GPU is a child process, so
a crash or a hang costs only its own step.
"""

import argparse
import datetime
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from parts import PARTS
from session import ROOT, Session, StepError

PART_SECONDS = 470


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {' '.join(PARTS)}")
    parser.add_argument("--out", type=Path, required=True, help="the report's folder")
    parser.add_argument("--model", help="real weights to check against transformers")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels that this Python lacks")
    parser.add_argument("--rehearse", action="store_true", help="run everything at toy sizes on the CPU")
    options = parser.parse_args()
    names = " ".join(options.parts).replace(",", " ").split()
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}")
    if "weights" in names and not (options.model or options.rehearse):
        parser.error("the part 'weights' needs MODEL=")
    names = names or [name for name in PARTS if name != "weights" or options.model or options.rehearse]

    with tempfile.TemporaryDirectory() as scratch:
        session = Session(Path(scratch), options.out.resolve(), options.model, options.rehearse)
        try:
            machine = prepare(session, options.wheels)
        except StepError as error:
            sys.exit(f"gpu-check: {error}")
        path = options.out / f"{re.sub('[^a-z0-9]+', '-', machine['gpu'].lower()).strip('-')}.json"
        failed = check(session, {name: PARTS[name] for name in names}, machine, path)
    print(f"gpu-check: wrote {path}. " + (f"Failed: {', '.join(failed)}." if failed else "Every step passed."))
    sys.exit(bool(failed))


def prepare(session, wheels):
    session.allow(PART_SECONDS)
    if wheels and (files := sorted(wheels.resolve().glob("*.whl"))):
        session.python("-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", session.site, *files)
    machine = session.probe("machine")
    if machine.pop("gpu_found") is False and not session.rehearse:
        raise StepError("torch finds no GPU. `make gpu-rehearsal` runs on a CPU.")
    if missing := machine.pop("missing"):
        print(f"gpu-check: this Python lacks {', '.join(missing)}, so steps will fail. See `make gpu-wheels`.")
    return machine


def check(session, parts, machine, path):
    """Parts that are not run keep their place in the report. Returns the steps that failed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    report = {**machine, "parts": json.loads(path.read_text())["parts"] if path.exists() else {}}
    failed = []
    for name, part in parts.items():
        session.allow(PART_SECONDS)
        steps = {}
        report["parts"][name] = {"date": datetime.date.today().isoformat(), "commit": commit(), "steps": steps}
        for label, step in part(session).items():
            print(f"\n=== {name}: {label}", flush=True)
            began = time.monotonic()
            try:
                outcome = {"passed": True, "result": step()}
            except Exception as error:
                outcome = {"passed": False, "error": str(error) or repr(error)}
                failed.append(f"{name}/{label}")
                print(f"FAILED: {outcome['error'].splitlines()[0]}", flush=True)
            steps[label] = {**outcome, "seconds": round(time.monotonic() - began, 1)}
            path.write_text(session.anonymous(json.dumps(report, indent=1)) + "\n")
    return failed


def commit():
    command = ["git", "-C", ROOT, "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


if __name__ == "__main__":
    main()
