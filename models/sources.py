"""Where tensors come from: a checkpoint's files, or a random generator."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..configs.architecture import Architecture
from ..configs.checkpoint import Checkpoint
from ..configs.errors import OctavoError
from ..configs.log import log
from ..configs.tensors import EMBEDDING, FP8_BLOCK, HEAD, TensorSpec, tensor_specs

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # both multiply, whatever the name says
PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")
# Frequencies are recomputed. Activations stay unquantized, and the cache finds its own scales.
UNUSED = re.compile(r".*\.(rotary_emb\.inv_freq|input_scale|[qkv]_scale|kv_scale)")
DUMMY_DEVIATION = 0.02


class Source(Protocol):
    specs: dict[str, TensorSpec]

    def is_fp8(self, name: str) -> bool: ...

    def fill(self, name: str, spans: Sequence[range], out: Tensor) -> None: ...

    def scales(self, name: str, spans: Sequence[range]) -> Tensor:
        """Of an FP8 slice, for each of its rows: fp32 [rows, 1] or [rows, column blocks]."""
        ...


class Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class CheckpointSource:
    """Checks every name and shape against the architecture before it reads any tensor."""

    def __init__(self, checkpoint: Checkpoint, model: Architecture) -> None:
        self.specs = tensor_specs(model)
        self._stored: dict[str, Stored] = {}
        for path in checkpoint.weight_files():
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(name)
                    self._stored[name] = Stored(path, tuple(view.get_shape()), view.get_dtype())
        if f"{HEAD}.weight" in self._stored:  # even if the config says that it is tied
            self.specs[f"{HEAD}.weight"] = self.specs[f"{EMBEDDING}.weight"]
        self._scale_names: dict[str, str] = {}
        for name, spec in self.specs.items():
            self._check(name, spec, model)
        self._check_leftovers(model)

    def is_fp8(self, name: str) -> bool:
        return name in self._scale_names

    def fill(self, name: str, spans: Sequence[range], out: Tensor) -> None:
        # Opened for each tensor, so that the mapped pages of earlier ones do not add up.
        with _open(self._stored[name].path) as file:
            out.copy_(file.get_slice(name)[tuple(slice(span.start, span.stop) for span in spans)])

    def scales(self, name: str, spans: Sequence[range]) -> Tensor:
        scale_name, (height, _), (rows, columns) = self._scale_names[name], self.specs[name].shape, spans
        with _open(self._stored[scale_name].path) as file:
            scales = file.get_tensor(scale_name).float()
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        if len(scales) != height:
            scales = scales.repeat_interleave(FP8_BLOCK if len(scales) > 1 else height, 0)
        if scales.shape[1] > 1:
            scales = scales[:, columns.start // FP8_BLOCK : -(-columns.stop // FP8_BLOCK)]
        return scales[rows.start : rows.stop]

    def _check(self, name: str, spec: TensorSpec, model: Architecture) -> None:
        if (stored := self._stored.get(name)) is None:
            raise OctavoError(f"The checkpoint lacks {name}, which its config.json calls for.")
        if stored.shape != spec.shape:
            raise OctavoError(f"{name} has the shape {stored.shape}, and config.json calls for {spec.shape}.")
        if stored.dtype in PLAIN_DTYPES:
            return
        if stored.dtype != "F8_E4M3" or len(spec.shape) != 2 or model.weight_format == "plain":
            raise OctavoError(f"{name} is stored as {stored.dtype}, which config.json does not describe.")
        height, width = spec.shape
        shapes = [(), (1,), (1, 1), (height,), (height, 1)]
        if model.weight_format == "fp8_block":
            shapes.append((-(-height // FP8_BLOCK), -(-width // FP8_BLOCK)))
        for scale_name in (name + suffix for suffix in SCALE_SUFFIXES):
            if scale_name in self._stored and self._stored[scale_name].shape in shapes:
                self._scale_names[name] = scale_name
                return
        raise OctavoError(f"{name} is FP8, and the checkpoint has no scales of a fitting shape for it.")

    def _check_leftovers(self, model: Architecture) -> None:
        leftovers = sorted(self._stored.keys() - self.specs.keys() - set(self._scale_names.values()))
        # DeepSeek-V3 ships one more layer, for multi-token prediction.
        extra_layer = f"model.layers.{len(model.layers)}."
        for name in leftovers:
            if not (UNUSED.fullmatch(name) or (model.family == "deepseek_v3" and name.startswith(extra_layer))):
                raise OctavoError(f"The checkpoint holds {name!r}, for which its config.json has no place.")
        if leftovers:
            log.info("Skipping %d tensors that serving does not use, such as %r", len(leftovers), leftovers[0])


class DummySource:
    """Random, and the same on every start. Ranks that read the same slice get the same values."""

    def __init__(self, model: Architecture) -> None:
        self.specs = tensor_specs(model)
        self._blocks = model.weight_format == "fp8_block"

    def is_fp8(self, name: str) -> bool:
        return self.specs[name].quantized

    def fill(self, name: str, spans: Sequence[range], out: Tensor) -> None:
        if out.is_meta:
            return
        if name.endswith("norm.weight"):
            out.fill_(1)
            return
        generator = torch.Generator(out.device).manual_seed(zlib.crc32(f"{name}{spans}".encode()))
        if self.is_fp8(name):
            out.copy_(torch.randn(out.shape, generator=generator, device=out.device))
        else:
            out.normal_(0, DUMMY_DEVIATION, generator=generator)

    def scales(self, name: str, spans: Sequence[range]) -> Tensor:
        rows, columns = map(len, spans)
        return torch.tensor(DUMMY_DEVIATION).expand(rows, -(-columns // FP8_BLOCK) if self._blocks else 1)


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise OctavoError(f"{path} is cut off or damaged ({error}). Download it again.") from None
