import ast
import subprocess
import sys
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LEVELS = [{"cli"}, {"tools"}, {"server"}, {"engine"}, {"scheduler", "models"}, {"kernels"}, {"configs"}]
BELOW = {name: set().union(*LEVELS[depth + 1 :]) for depth, level in enumerate(LEVELS) for name in level}
BELOW["scheduler"] = {"configs"}


def sources(part):
    return [ROOT / "cli.py"] if part == "cli" else sorted((ROOT / part).rglob("*.py"))


def imports(path):
    """(the module's full name, whether the import is relative), inside functions too."""
    package = ".".join(["octavo", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", node.level > 0) for alias in node.names)


@pytest.mark.parametrize("part", sorted(BELOW))
def test_imports_are_relative_and_only_run_downward(part):
    own = [(path.name, *each) for path in sources(part) for each in imports(path) if each[0].startswith("octavo")]
    allowed = {part, *BELOW[part], "__version__"}
    assert own
    assert [each for each in own if not each[2] or each[1].split(".")[1] not in allowed] == []


def test_every_folder_of_source_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.relative_to(ROOT).parent.parts for part in BELOW for path in sources(part)}
    assert {".".join(["octavo", *folder]) for folder in folders} <= set(listed)


def test_the_front_process_the_scheduler_and_the_light_tools_load_no_torch():
    paths = [path for part in ("cli", "server", "scheduler", "configs") for path in sources(part)]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths if path.stem != "__init__"]
    modules += ["tools.commands", "tools.plan", "tools.bench_serve"]
    code = "; ".join([*(f"import octavo.{each}" for each in modules), "import sys; print(*sys.modules)"])
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "triton", "numba"} & set(loaded.split())
