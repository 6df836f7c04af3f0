"""Real servers on loopback, and small checkpoints for their text layer."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

OCTAVO = [sys.executable, "-P", "-m", "octavo"]
SCRIPTED = [sys.executable, "-P", str(Path(__file__).with_name("standin.py"))]


def environment(**variables):
    """This process's, less Octavo's own settings. A variable that is given as None is left out."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("OCTAVO_")}
    return {key: value for key, value in (inherited | variables).items() if value is not None}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def script(say, **options):
    """The request field that tells the stand-in engine what to produce."""
    return {"cache_salt": json.dumps({"say": say, **options}, ensure_ascii=False)}


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        assert self.body.endswith(b"data: [DONE]\n\n")
        return [json.loads(event.removeprefix(b"data: ")) for event in self.body.split(b"\n\n")[:-2]]


class Server:
    def __init__(self, model, *flags, command=OCTAVO, key=None, wait=True, **variables):
        self.key = key
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", str(model), "--port", "0", "--served-model-name", "m", *map(str, flags)],
            stdout=self._log,
            stderr=self._log,
            env=environment(**variables),
        )
        if wait:
            until(lambda: "Serving on" in self.log or self.process.poll() is not None, 300)
            found = re.search(r"Serving on \S+:(\d+)", self.log)
            assert found, self.log
            self.port = int(found[1])
            self.url = f"http://127.0.0.1:{self.port}"
            self.engine = next(iter(psutil.Process(self.process.pid).children()), None)  # Docker's client has none

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def client(self, key=None):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or self.key or "none", max_retries=0)

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        if headers is None:
            headers = bearer(self.key) if self.key else {}
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def fetch(self, path, body=None, headers=None, method=None):
        with contextlib.closing(self.send(path, body, headers, method)) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def stats(self):
        return self.fetch("/stats").json

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        log = self.log
        self._log.close()
        assert "Traceback" not in log, log


def bare_checkpoint(folder, **config):
    """With --load-format dummy, its tokens are bytes. Id 300 ends a turn."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps({"vocab_size": 320, "eos_token_id": 300} | config))
    return str(folder)


def sentencepiece_checkpoint(folder, template, markers=()):
    """A tokenizer built like Llama-2's and Mistral's, with fewer tokens than the model has rows."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"ehnortw"]
    merges = [("▁" + word[:cut], word[cut]) for word in ("one", "two", "three") for cut in range(len(word))]
    merges = list(dict.fromkeys(merges))
    vocabulary = {piece: id for id, piece in enumerate(pieces + [a + b for a, b in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *markers])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    bare_checkpoint(folder, eos_token_id=2)
    tokenizer.enable_truncation(8)  # as some published files have it
    tokenizer.save(f"{folder}/tokenizer.json")
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": template}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer.no_truncation()
    return tokenizer


@contextlib.contextmanager
def chromium(**options):
    """A page in a headless browser that reaches for nothing by itself."""
    from playwright.sync_api import sync_playwright

    flags = "gpu", "quic", "background-networking", "component-update", "sync"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--no-first-run", *(f"--disable-{flag}" for flag in flags)]
        )
        yield browser.new_page(**options)
        browser.close()
