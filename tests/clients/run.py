"""`make clients`: installs other people's clients in a venv of their own, and runs checks.py there."""

import os
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
VENV = HERE.parents[1] / ".venv-clients"
# The clients report to no one and look nothing up. The server has put the model in the hub's cache.
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    **{
        f"LITELLM_LOCAL_{name}": "True"
        for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
    },
}

sys.path.insert(0, str(HERE.parent))
from support.serving import Server  # noqa: E402

if not VENV.exists():
    venv.create(VENV, with_pip=True)
python = VENV / "bin/python"
subprocess.run([python, "-m", "pip", "install", "-q", "-r", HERE / "requirements.txt"], check=True)
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
with Server(model, "--served-model-name", model, "--dtype", "float32", "--api-key", "key") as server:
    variables = os.environ | QUIET | {"SERVER_URL": server.url, "SERVER_MODEL": model, "OPENAI_API_KEY": "key"}
    command = [python, "-P", "-m", "pytest", "--noconftest", HERE / "checks.py", *sys.argv[1:]]
    status = subprocess.run(command, env=variables).returncode
sys.exit(status)
