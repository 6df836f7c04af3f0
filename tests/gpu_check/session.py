"""Starts the child processes of gpu-check, inside the time that their part has left."""

import contextlib
import http.client
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]


class StepError(Exception):
    pass


class Session:
    def __init__(self, scratch, out, model, rehearse):
        self.scratch, self.out, self.model, self.rehearse = scratch, out, model, rehearse
        self.site = scratch / "site"
        self.site.mkdir()
        (self.site / "octavo").symlink_to(ROOT)  # the repository's root is the package
        paths = [str(self.site), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("OCTAVO_")}
        self.environment |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
        if rehearse:
            self.environment["CUDA_VISIBLE_DEVICES"] = ""
        self.deadline = 0

    def allow(self, seconds):
        self.deadline = time.monotonic() + seconds

    def anonymous(self, text):
        """Reports are published, so they hold no local paths."""
        return text.replace(f"{self.scratch}/", "").replace(f"{ROOT}/", "")

    def python(self, *arguments, capture=False, under=()):
        """Runs to the end. `capture` returns standard output, parsed as JSON. `under` is a command that starts it."""
        result = self.scratch / "result.json"
        with result.open("w") as file, self._child(arguments, file if capture else None, under) as (process, _):
            if process.wait(self._time_left()):
                raise StepError(f"Exit status {process.returncode}.")
        return json.loads(result.read_text()) if capture else None

    def octavo(self, *arguments):
        return self.python("-m", "octavo", *arguments, "--json", capture=True)

    def pytest(self, *tests, select="", under=()):
        """`select` is pytest's -k. A rehearsal only collects the tests: `make test` runs them on the CPU."""
        results = self.scratch / "junit.xml"
        flags = ["-q", "--offline", "--tb=short", "--continue-on-collection-errors", f"--junitxml={results}"]
        if self.rehearse:
            flags += ["-q", "--collect-only"]
        elif importlib.util.find_spec("xdist") and not under:  # compiling kernels takes most of the time
            flags += ["-n", min(8, max(1, (os.cpu_count() or 2) // 2))]
        paths = [f"tests/{each}" for each in tests]
        self.python("-m", "pytest", "-p", "no:cacheprovider", *flags, "-k", select, *paths, under=under)
        suite = ElementTree.parse(results).find("testsuite")
        return {count: int(suite.get(count)) for count in ("tests", "skipped")}

    def probe(self, name, **arguments):
        return self.python(Path(__file__).with_name("probes.py"), name, json.dumps(arguments), capture=True)

    @contextlib.contextmanager
    def serving(self, *arguments):
        """Yields the server once it has given a token."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            server = Server(free.getsockname()[1])
        began = time.monotonic()
        with self._child(["-m", "octavo", "serve", *arguments, "--port", server.port]) as (process, output):
            while not server.is_healthy():
                if process.poll() is not None:
                    raise StepError(f"The server ended with status {process.returncode}.")
                time.sleep(min(0.05, self._time_left()))
            model = json.loads(server.ask("/v1/models"))["data"][0]["id"]
            server.ask("/v1/completions", {"model": model, "prompt": [5], "max_tokens": 1}, self._time_left())
            server.launch_seconds = time.monotonic() - began
            server.start_log = "".join(output.copy())
            yield server

    def _time_left(self):
        if (left := self.deadline - time.monotonic()) <= 0:
            raise StepError("The part's time ran out.")
        return left

    @contextlib.contextmanager
    def _child(self, arguments, stdout=None, under=()):
        """Yields the process and its last lines of output, which is shown as it comes. They are added to any error."""
        self._time_left()
        tail, (reader, writer) = deque(maxlen=40), os.pipe()

        def relay():
            with open(reader, errors="replace") as lines:
                for line in lines:
                    tail.append(line[:300])
                    print(line, end="", flush=True)

        command = [str(each) for each in (*under, sys.executable, *arguments)]
        process = subprocess.Popen(
            command, stdout=stdout or writer, stderr=writer, cwd=ROOT, env=self.environment, start_new_session=True
        )
        os.close(writer)
        (relaying := threading.Thread(target=relay, daemon=True)).start()
        failure = None
        try:
            yield process, tail
        except subprocess.TimeoutExpired:
            failure = "The part's time ran out."
        except StepError as error:
            failure = str(error)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its own children, which may hold the GPU
            process.wait()
            relaying.join(2)
        if failure:
            raise StepError(f"{failure}\n{''.join(tail)}")


class Server:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.launch_seconds, self.start_log = None, ""

    def ask(self, path, body=None, timeout=10):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise StepError(f"{path} answered {response.status}: {text[:300]}")
        return text

    def is_healthy(self):
        try:
            self.ask("/health")
        except (OSError, http.client.HTTPException, StepError):
            return False
        return True

    def metric(self, name, label=""):
        """(the line's labels, its value)"""
        line = next(
            each for each in self.ask("/metrics").splitlines() if each.startswith(f"octavo:{name}") and label in each
        )
        labels, _, value = line.rpartition(" ")
        return labels, float(value)
