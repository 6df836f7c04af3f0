"""Installs Octavo outside the checkout, into a venv that borrows this one's dependencies."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree's files, so that building leaves nothing in the checkout."""
    clutter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "reports")
    folder = shutil.copytree(ROOT, tmp_path / "clone", ignore=clutter)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", *identity, *command, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_server_answers_the_openai_client(source, clone, smol, tmp_path):
    openai = pytest.importorskip("openai")
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, clone, cwd=tmp_path)
        [requirement] = tmp_path.glob("*.whl")
    venv.create(home := tmp_path / "venv", symlinks=True)
    [site] = home.glob("lib/*/site-packages")
    # A path in a .pth file is not searched for further ones, so the editable install stays out.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(home / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=tmp_path)

    assert {re.split("[-.]", each.name)[0] for each in site.iterdir()} == {"octavo", "dependencies"}
    shipped = {path.relative_to(site / "octavo") for path in (site / "octavo").rglob("*")}
    folders = [each.name for each in (site / "octavo").iterdir() if each.is_dir()]
    assert "tests" not in folders
    assert {path.relative_to(clone) for each in folders for path in (clone / each).rglob("*")} <= shipped
    shutil.rmtree(clone)

    command = [home / "bin/octavo", "serve", smol, "--port", "0", "--kv-cache-tokens", "512"]
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127.0.0.1:\d+", line)))
            reply = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions.create(
                model=smol,
                messages=[{"role": "user", "content": "What is the capital of France?"}],
                temperature=0,
                max_completion_tokens=12,
            )
            assert "Paris" in reply.choices[0].message.content
            assert not any("libtorch" in each.path for each in psutil.Process(server.pid).memory_maps())
        finally:
            server.terminate()
    assert server.returncode == 0
