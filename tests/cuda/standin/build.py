"""Builds the stand-in for this Python's CUDA torch, and prints the variables under which a program runs over it.

env $(.venv-cuda/bin/python tests/cuda/standin/build.py) .venv-cuda/bin/octavo serve ...
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).parent
LIBRARY = Path(sys.prefix, "standin", "libcuda.so.1")
HEADER_FOLDERS = ("nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include")  # the last has crt/


def build():
    """The library's path. It is compiled only if a source is newer, and several processes may ask at once."""
    newest = max(path.stat().st_mtime for path in SOURCES.iterdir() if path.is_file())
    if LIBRARY.exists() and LIBRARY.stat().st_mtime > newest:
        return LIBRARY
    folders = [Path(sysconfig.get_path("purelib"), folder) for folder in HEADER_FOLDERS]
    if not all(folder.is_dir() for folder in folders):
        raise RuntimeError(f"{sys.executable} has no CUDA 13 build of torch. `make test-cuda` installs one.")
    LIBRARY.parent.mkdir(exist_ok=True)
    unfinished = LIBRARY.with_name(f"unfinished-{os.getpid()}")
    flags = ["-std=c++17", "-O1", "-Wall", "-fPIC", "-shared"]
    flags += [f"-Wl,-soname,{LIBRARY.name}", f"-Wl,--version-script,{SOURCES / 'exports.map'}"]
    includes = [f"-isystem{folder}" for folder in folders]
    compiler = os.environ.get("CXX", "g++")
    subprocess.run([compiler, *flags, *includes, *sorted(SOURCES.glob("*.cpp")), "-o", unfinished], check=True)
    return unfinished.replace(LIBRARY)


def variables():
    """Preloaded, its functions come before the runtime's and the libraries', and it is the driver by its name."""
    library = build()
    return {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(library.parent)}


if __name__ == "__main__":
    print(*(f"{name}={value}" for name, value in variables().items()))
