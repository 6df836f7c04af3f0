"""Starts published models on the meta device, with every launch compiled for a GPU that is not there.

python tests/gpu/walk.py                      every model, format and GPU generation
python tests/gpu/walk.py Llama-3.1-8B:int8:90 some cases, as MODEL:FORMAT:CAPABILITY[:RANKS]
"""

import argparse
import json
import os
import random
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from octavo.configs.blueprint import Blueprint
from octavo.configs.errors import OctavoError
from octavo.configs.sampling import Sampling
from octavo.configs.settings import EngineSettings
from octavo.configs.tensors import Shard
from octavo.engine.device import CudaDevice, Device
from octavo.engine.engine import Engine
from octavo.engine.messages import Request
from octavo.engine.worker import Worker
from support.compiler import GPUS, absent_gpu
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CONFIGS = Path(__file__).with_name("configs")
MODELS = sorted(path.name for path in CONFIGS.iterdir())
QUANTIZED = {
    "int8": MODELS,
    "fp8": ["Llama-3.1-8B", "Mistral-7B-v0.1", "DeepSeek-V2-Lite", "DeepSeek-V3"],
    "int4": ["Llama-2-7B", "Llama-3.1-8B", "Llama-3.2-1B", "Mistral-7B-v0.1"],
}
SHARDED = {"Llama-3.1-70B": 4, "DeepSeek-V3": 8}
PIPELINED = {"_paged_kernel", "_dense_kernel", "_matmul_kernel"}
MATMULS = {"mm", "bmm", "addmm", "linear", "matmul"}


class Operations(TorchDispatchMode):
    """Lists torch's launches among Triton's, and refuses what the meta device accepts but a GPU does not."""

    def __init__(self, launches):
        super().__init__()
        self._launches, self._seen, self._names = launches, len(launches), []

    def names(self):
        self._names += [launch.name for launch in self._launches[self._seen :]]
        self._seen = len(self._launches)
        return self._names

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        assert all(x.is_meta or not x.dim() for x in tensors), f"{name} got a tensor on the host"
        assert name not in MATMULS or len({x.dtype for x in tensors}) == 1, f"{name} got mixed dtypes"
        if not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            self.names().append(name)
        return operation(*args, **(kwargs or {}))


class MetaGpu(Device):
    """Every token that it samples is 0."""

    has_graphs, depth = True, 2

    def __init__(self, launches):
        super().__init__("meta")
        self._launches, self.launches_per_layer = launches, 0

    def total_bytes(self):
        return 1 << 41

    free_bytes, better_dtypes = total_bytes, CudaDevice.better_dtypes

    def download(self, tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def capture(self, work):
        with Operations(self._launches) as operations:
            result = work()
        writes = [place for place, name in enumerate(operations.names()) if name == "_write_kernel"]
        self.launches_per_layer = max(self.launches_per_layer, *(b - a for a, b in pairwise(writes)), 0)
        return lambda: result


def serve_varied_requests(engine):
    """Arrivals of many sizes, some on shared prefixes, so that eager steps mix every kind of row."""
    rng, longest = random.Random(0), engine.info.max_model_len
    prefixes = [[], [], [5] * 3000, [6] * 1111]
    for index in range(40):
        size = rng.choice([1, 2, 7, 9, 16, 17, 33, 100, 170, 171, 513, 2500, 9000])
        prompt = (rng.choice(prefixes) + rng.choices(range(1000), k=size))[: longest - 40]
        engine.submit(Request(index, prompt, Sampling(rng.randint(1, 30), logprobs=rng.choice([None, None, 3]))))
        for _ in range(rng.randint(0, 2)):
            engine.step()
    while engine.busy:
        engine.step()


def walk(model, cache_format, capability, ranks=1, whole=False, sass_folder=None):
    """Unless `whole`, the model keeps one layer of each kind. `sass_folder` gets each kernel's machine code."""
    config = json.loads((CONFIGS / model / "config.json").read_text())  # an absolute path replaces CONFIGS
    if not whole:
        config |= {"num_hidden_layers": 2, "first_k_dense_replace": 1}
    with tempfile.TemporaryDirectory() as folder, absent_gpu(capability) as launches:
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = EngineSettings(
            model=folder,
            load_format="dummy",
            kv_cache_dtype=cache_format,
            kv_cache_tokens=1 << 18,
            host_cache_gb=0,
            self_check=False,  # the meta device computes nothing
        )
        device = MetaGpu(launches)
        try:
            if ranks > 1:
                torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
                with torch.inference_mode():
                    Worker(Blueprint.find(settings), device, Shard(0, ranks))
            else:
                engine = Engine(settings, device)
        except OctavoError as error:
            return {"refused": str(error)}
        finally:
            if ranks > 1:
                torch.distributed.destroy_process_group()
        warmed = {launch.kernel.hash for launch in launches}
        if ranks == 1 and not whole:
            serve_varied_requests(engine)
    distinct = {launch.kernel.hash: launch for launch in launches}.values()
    if sass_folder:
        sass_folder.mkdir(parents=True, exist_ok=True)
        for launch in distinct:
            (sass_folder / f"{launch.name}-{launch.kernel.hash[:8]}.sass").write_text(launch.sass)
    kernels = [
        {"name": launch.name, "warmed": launch.kernel.hash in warmed, "warps": launch.kernel.metadata.num_warps}
        | {"shared_bytes": launch.shared_bytes}
        | (launch.machine_code if capability == 90 else {})
        for launch in distinct
    ]
    return {"kernels": kernels, "launches_per_layer": device.launches_per_layer}


def problems(model, cache_format, capability, result):
    lacks_fp8 = capability == 80 and (cache_format == "fp8" or model == "DeepSeek-V3")
    if lacks_fp8 or "refused" in result:
        is_right = lacks_fp8 and "compute capability 8.9" in result.get("refused", "")
        return [] if is_right else [result.get("refused", "FP8 was not refused")]
    found = []
    for kernel in result["kernels"]:
        name, loop = kernel["name"], kernel.get("loop", {})
        if not kernel["warmed"]:
            found.append(f"{name} compiled after the warm-up")
        if kernel.get("spilled_bytes"):
            found.append(f"{name} spills {kernel['spilled_bytes']} bytes")
        if hazards := kernel.get("hazards"):
            found.append(f"{name} overwrites an operand of a running wgmma ({hazards[0]})")
        if loop and name in PIPELINED:
            # At head size 64, an int4 tile has only 8 bytes for each thread of 8 warps.
            is_small = (model, cache_format, kernel["warps"]) == ("Llama-3.2-1B", "int4", 8)
            if ("LDGSTS.E.64" if is_small else "LDGSTS.E.BYPASS.128") not in loop:
                found.append(f"{name} has no wide asynchronous loads in its loop")
            if {"LDS.U8", "LDS.S8"} & loop.keys():
                found.append(f"{name} reads shared memory by the byte")
    return found


def every_case():
    cases = [(model, "auto", 1) for model in MODELS] + [(model, "auto", ranks) for model, ranks in SHARDED.items()]
    cases += [(model, cache_format, 1) for cache_format, models in QUANTIZED.items() for model in models]
    return [f"{model}:{cache_format}:{gpu}:{ranks}" for gpu in GPUS for model, cache_format, ranks in cases]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--whole", action="store_true", help="keep every layer, and skip the varied requests")
    parser.add_argument("--kernels", action="store_true", help="list each kernel's figures")
    parser.add_argument("--json", action="store_true", help="print each case's figures as a line of JSON")
    parser.add_argument("--sass", type=Path, metavar="FOLDER", help="write each kernel's machine code there")
    options, failed = parser.parse_args(), False
    for case in options.cases or every_case():
        model, cache_format, *numbers = case.split(":")
        result = walk(model, cache_format, *map(int, numbers), whole=options.whole, sass_folder=options.sass)
        found = problems(model, cache_format, int(numbers[0]), result)
        failed |= bool(found)
        if options.json:
            print(json.dumps(result | {"problems": found}))
            continue
        kernels = result.get("kernels", [])
        print(f"{case:36} {len(kernels):3} kernels  {'; '.join(found) or result.get('refused', 'ok')}", flush=True)
        for kernel in kernels * options.kernels:
            print("   ", *(f"{key}={sum(x.values()) if key == 'loop' else x}" for key, x in kernel.items()))
    return failed


if __name__ == "__main__":
    sys.exit(main())
