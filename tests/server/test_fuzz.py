"""schemathesis, from the server's own OpenAPI description, against a real engine."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.serving import Server, until

EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "20")


def test_no_request_gets_a_5xx(tiny, tmp_path):
    flags = "--load-format", "dummy", "--kv-cache-tokens", 8192, "--max-model-len", 512
    with Server(tiny("llama"), *flags) as server:
        # A random model name would stop nearly every request at a 404.
        document = server.fetch("/openapi.json").json
        for schema in document["components"]["schemas"].values():
            schema.get("properties", {}).pop("model", None)
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json", "--url", server.url]
        command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--seed", "1", "--max-examples", EXAMPLES]
        command += ["--include-method", "POST", "--suppress-health-check", "all", "--request-timeout", "120"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        until(lambda: server.stats()["pages_used"] == 0)
        assert server.stats()["generated_tokens"] > 0
        print(result.stdout)
