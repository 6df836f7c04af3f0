"""Flags, variables and config files."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import pytest
from octavo import cli
from octavo.configs.errors import OctavoError
from octavo.configs.loading import PRESETS, load_settings
from octavo.configs.server import ServerSettings
from octavo.configs.settings import EngineSettings
from support.serving import OCTAVO, environment
from typer import Argument

CLEAN = "model: org/name\nmax_model_len: 64\nspeculation: false\napi_key: ['0123', 'two']\n"


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)


@pytest.fixture
def load(tmp_path):
    def load(content, schema=ServerSettings, **flags):
        (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(schema, flags, str(tmp_path / "c.yaml"))

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("_", "-"),
        "---\n# mine\n" + CLEAN.replace("64", '"64"  # short') + "port:\nrevision: null\n",
        CLEAN.replace("speculation: false", "no-speculation: yes").replace("['0123', 'two']", "0123, two"),
        CLEAN.replace("max_model_len", "--Max-Model-Len").replace("['0123', 'two']", "\n  - 0123\n  - two"),
        '{"model": "org/name", "max_model_len": 64, "speculation": false, "api_key": ["0123", "two"]}',
    ],
)
def test_a_file_reads_the_same_however_it_is_saved(load, content):
    assert load(content) == ServerSettings(
        model="org/name", max_model_len=64, speculation=False, api_key=["0123", "two"]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "max-num-seq: 3", r"'max-num-seq' on line 5 .* nearest is max-num-seqs"),
        (CLEAN + "prot:", "nearest is port"),
        (CLEAN + "max-model-len: 65", "line 2 .* line 5 .* two values"),
        (CLEAN + "port: high", r"line 5 .*'high'.* integer"),
        (CLEAN + "no-auth: perhaps", "true or false"),
        ("model: a\napi_key: [SECRET", "Line 2 .* not valid YAML"),
        ("model: a\napi_key: SECRET SECRET", "'api_key' on line 2"),
        *((f"model: a\napi_key: {sign}SECRET", "Line 2 .* quote") for sign in "!&*"),
        (CLEAN + "no_speculation: false", "line 3 .* line 5 .* two values"),
        ("- a", "key: value"),
        (b"model: \xe9", "UTF-8"),
        ("", "Name a model"),
    ],
)
def test_a_bad_file_names_the_cause(load, content, message):
    with pytest.raises(OctavoError, match=message) as error:
        load(content)
    assert "SECRET" not in str(error.value)


def test_flags_beat_variables_which_beat_the_file(load, monkeypatch):
    monkeypatch.setenv("OCTAVO_PORT", "2")
    monkeypatch.setenv("OCTAVO_MAX_MODEL_LEN", "20")
    monkeypatch.setenv("OCTAVO_API_KEY", "")
    monkeypatch.setenv("OCTAVO_NO_AUTH", "1")
    monkeypatch.setenv("OCTAVO_SERVICE_HOST", "set by Kubernetes")
    settings = load(CLEAN + "port: 1", port="3", host=None)
    assert (settings.port, settings.max_model_len, settings.auth, settings.api_key) == (3, 20, False, ["0123", "two"])


def test_only_a_variable_that_looks_like_a_setting_gets_a_warning(load, monkeypatch, caplog):
    for name in ("API_KEYS", "SERVICE_HOST", "SERVICE_PORT", "PORT_8000_TCP", "BENCH_KEY", "CONFIG"):
        monkeypatch.setenv(f"OCTAVO_{name}", "SECRET")
    load(CLEAN)
    assert caplog.messages == ["'OCTAVO_API_KEYS' is not a setting, and is ignored. The nearest is OCTAVO_API_KEY."]


def test_values_as_people_type_them(load):
    origins = "http://LocalHost:3000/, https://example.com:443, *"
    settings = load(CLEAN, dtype="half", max_model_len="8K", kv_cache_tokens="8k", allowed_origins=origins)
    assert (settings.dtype, settings.max_model_len, settings.kv_cache_tokens) == ("float16", 8192, 8000)
    assert settings.allowed_origins == ["http://localhost:3000", "https://example.com", "*"]


def test_a_kubernetes_service_link_is_named(load, monkeypatch):
    monkeypatch.setenv("OCTAVO_PORT", "tcp://127.0.0.1:8000")
    with pytest.raises(OctavoError, match=r"OCTAVO_PORT \('tcp://"):
        load(CLEAN)
    assert load(CLEAN, EngineSettings).max_model_len == 64


def test_presets_load_by_name():
    for path in PRESETS.glob("*.yaml"):
        assert load_settings(ServerSettings, {"model": "m"}, path.stem).model == "m"
    with pytest.raises(OctavoError, match="neither a file nor a preset"):
        load_settings(ServerSettings, {}, "absent")


def test_flags_reach_the_settings(monkeypatch):
    seen = []

    def serve(settings: ServerSettings):
        seen.append(settings)

    monkeypatch.setattr("octavo.server.serve.serve", serve)
    arguments = "serve m --api-key a --api-key b --no-auth --no-prefix-caching --enforce-eager --layer-budgets 64,96"
    cli._application(arguments.split())(arguments.split(), standalone_mode=False)
    expected = {"auth": False, "prefix_caching": False, "enforce_eager": True, "layer_budgets": [64, 96]}
    assert seen == [ServerSettings(model="m", api_key=["a", "b"], **expected)]


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [("m hi", {}), ("--model m hi", {}), ("hi --config c.yaml", {}), ("hi", {"OCTAVO_CONFIG": "c.yaml"})],
)
def test_the_model_before_a_prompt_may_come_from_elsewhere(monkeypatch, tmp_path, arguments, variables):
    seen = []

    def generate(settings: EngineSettings, prompt: Annotated[str, Argument()]):
        seen.append((settings.model, prompt))

    monkeypatch.setattr("octavo.server.generate.generate", generate)
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text("model: m")
    words = ["generate", *arguments.split()]
    cli._application(words)(words, standalone_mode=False)
    assert seen == [("m", "hi")]


def test_the_version_is_the_installed_one():
    assert subprocess.check_output([*OCTAVO, "--version"], text=True) == f"octavo {version('octavo')}\n"


def test_help_lists_every_setting_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", *OCTAVO[1:], "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    for name in ServerSettings.model_fields.keys() - {"model"}:
        assert f"--{name.replace('_', '-')} " in result.stdout
        assert re.search(f"`--(no-)?{name.replace('_', '-')}`", manual), name
    assert not re.search(r"\| +(torch|numpy|transformers|fastapi)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve m --dtype double", "--dtype ('double') is not valid"),
        ("serve m --allowed-origins example.com", "a scheme and host"),
        ("serve m --model n", "either MODEL or --model"),
        ("serve mistral-7b", "--config mistral-7b"),
        ("generate m", "Give PROMPT"),
        ("generate --model m", "Give PROMPT"),
        ("generate HuggingFaceTB/SmolLM2-135M-Instruct --config smollm2-cpu", "Give PROMPT"),
        ("serve m --allowed-origins https://*.example.com", "a scheme and host"),
        ("serve m --max-model-length 5", "Possible options: --max-model-len"),
        ("serve", "Name a model"),
        ("serve ./absent --port 0", "./absent is not a folder"),
        ("generate ./absent hello", "./absent is not a folder"),
    ],
)
def test_a_bad_command_is_one_message(arguments, message):
    result = subprocess.run([*OCTAVO, *arguments.split()], capture_output=True, text=True)
    assert result.returncode and result.stderr.count(message) == 1 and "Traceback" not in result.stderr
