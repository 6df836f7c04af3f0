"""The GPUs that `octavo plan` knows by name."""

from typing import NamedTuple

from ..configs.errors import OctavoError


class Gpu(NamedTuple):
    name: str
    gib: float
    gb_per_s: float  # the maker's figure
    fp8: bool = True


GPUS = [
    Gpu("B200", 179.0, 8000),
    Gpu("H200", 140.4, 4800),
    Gpu("H100", 79.6, 3350),
    Gpu("A100-80GB", 80.0, 2039, fp8=False),
    Gpu("A100-40GB", 40.0, 1555, fp8=False),
    Gpu("L40S", 44.9, 864),
    Gpu("L4", 22.4, 300),
    Gpu("RTX-4090", 23.9, 1008),
    Gpu("A10", 22.4, 600, fp8=False),
    Gpu("RTX-3090", 24.0, 936, fp8=False),
]


def find_gpu(name: str, gib: float | None = None, gb_per_s: float | None = None) -> Gpu:
    """The figures replace the named GPU's, or describe one that is not listed."""

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text.upper())).removeprefix("NVIDIA")

    for gpu in GPUS:
        if plain(gpu.name) == plain(name):
            label = "GPU" if gib or gb_per_s else gpu.name
            return Gpu(label, gib or gpu.gib, gb_per_s or gpu.gb_per_s, gpu.fp8)
    if gib and gb_per_s:
        return Gpu(name, gib, gb_per_s)
    raise OctavoError(
        f"There is no GPU named {name!r}. Choose from {', '.join(gpu.name for gpu in GPUS)}, "
        "or describe it with both --gpu-gb and --gpu-bandwidth."
    )
