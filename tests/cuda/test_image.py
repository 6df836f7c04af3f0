"""Builds docker/Dockerfile and serves from it: `make test-image`. BASE_IMAGE names another base image."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest
from cuda import traffic
from cuda.harness import CONFIGS, LLAMA, TESTS, UNCHECKED
from cuda.standin.build import build
from huggingface_hub import snapshot_download
from support.serving import Server

IMAGE = "octavo-test"
GKE_DRIVER_FOLDER = "/usr/local/nvidia/lib64"


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


class Docker:
    def build(self, *arguments):
        subprocess.run(["docker", "build", *arguments], check=True)

    def config(self):
        return json.loads(output("docker", "image", "inspect", IMAGE))[0]["Config"]

    @contextlib.contextmanager
    def container(self, *options):
        """Yields the start of a command that runs a program in the image, on this machine's network."""
        yield ["docker", "run", "--rm", "--network", "host", "--entrypoint", "", *options, IMAGE]


class Buildah:
    """With chroot isolation it needs no engine and no container runtime."""

    def build(self, *arguments):
        subprocess.run(["buildah", "bud", "--format", "docker", "--isolation", "chroot", *arguments], check=True)

    def config(self):
        return json.loads(output("buildah", "inspect", "--type", "image", IMAGE))["Docker"]["config"]

    @contextlib.contextmanager
    def container(self, *options):
        name = output("buildah", "from", "--pull-never", IMAGE)
        try:
            yield ["buildah", "run", "--isolation", "chroot", *options, name, "--"]
        finally:
            output("buildah", "rm", name)


@pytest.fixture(scope="module")
def builder():
    """Docker if its engine answers, or else buildah, once it has built the image."""
    has_engine = shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0
    assert has_engine or shutil.which("buildah"), "This needs a Docker engine, or buildah."
    found = Docker() if has_engine else Buildah()
    base = ["--build-arg", f"BASE_IMAGE={name}"] if (name := os.environ.get("BASE_IMAGE")) else []
    found.build("-f", TESTS.parent / "docker" / "Dockerfile", "-t", IMAGE, *base, TESTS.parent)
    return found


@contextlib.contextmanager
def serving(builder, model, flags, options=()):
    """The image's entry point with the folder `model` mounted. It must pass the image's health check."""
    config = builder.config()
    program, subcommand = config["Entrypoint"]
    assert (subcommand, config["User"]) == ("serve", "10001")
    with (
        builder.container("-v", f"{model}:/model:ro", *options) as run,
        Server("/model", "--host", "127.0.0.1", *flags, command=[*run, program]) as server,
    ):
        try:
            yield server
            _, *health_check = config["Healthcheck"]["Test"]
            output(*run, "env", f"OCTAVO_PORT={server.port}", *health_check)
        finally:
            server.process.terminate()  # unlike a kill, this ends the container too
            server.process.wait(120)


def test_with_no_gpu_it_serves_real_weights_on_the_cpu(builder, smol, tmp_path):
    model = snapshot_download(smol, local_dir=tmp_path / "model", allow_patterns=["*.json", "*.safetensors"])
    with serving(builder, model, ["--kv-cache-tokens", 512]) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.fetch("/v1/chat/completions", {"messages": question, "temperature": 0, "max_tokens": 12})
        assert "Paris" in reply.json["choices"][0]["message"]["content"]
        assert server.stats()["device"] == "cpu"


def test_it_finds_a_driver_where_gke_mounts_it(builder):
    """The stand-in is preloaded by its bare name, so only the image's own search path can find it."""
    options = ["-v", f"{build().parent}:{GKE_DRIVER_FOLDER}:ro", "--env", "LD_PRELOAD=libcuda.so.1"]
    with serving(builder, CONFIGS / LLAMA, [*UNCHECKED, "--host-cache-gb", 0], options) as server:
        assert (server.stats()["device"], server.stats()["backend"]) == ("Stand-in GPU", "triton")
        traffic.mixed(server)
        assert "violation" not in server.log
