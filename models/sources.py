"""Where tensors come from: a checkpoint's files, or a random generator."""

import re
import zlib
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..configs.architecture import Architecture
from ..configs.checkpoint import Checkpoint
from ..configs.errors import OctavoError
from ..configs.log import log
from ..configs.tensors import EMBEDDING, FP8_BLOCK, HEAD, WHOLE, Shard, TensorSpec, tensor_specs
from .files import DTYPES, PLAIN_DTYPES, Extent, Stored, read_header
from .read_ahead import ReadAhead

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # both multiply, whatever the name says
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


class CheckpointSource:
    """Checks every name and shape against the architecture before it reads any tensor.

    It gives any slice of any tensor, and reads ahead the rows that `shard` has a part in.
    """

    def __init__(self, checkpoint: Checkpoint, model: Architecture, shard: Shard = WHOLE) -> None:
        self.specs = tensor_specs(model)
        self._stored: dict[str, Stored] = {}
        for path in checkpoint.weight_files():
            self._stored |= read_header(path)
        if f"{HEAD}.weight" in self._stored:  # even if the config says that it is tied
            self.specs[f"{HEAD}.weight"] = self.specs[f"{EMBEDDING}.weight"]
        self._scale_names: dict[str, str] = {}
        for name, spec in self.specs.items():
            self._check(name, spec, model)
        self._check_leftovers(model)
        self._read_ahead = ReadAhead({name: self._extents(name, shard) for name in self.specs})

    def is_fp8(self, name: str) -> bool:
        return name in self._scale_names

    def fill(self, name: str, spans: Sequence[range], out: Tensor) -> None:
        self._read_ahead.wait_for(name)
        rows, *others = spans
        values = self._stored[name].rows(rows).mapped()
        out.copy_(values[:, *(slice(span.start, span.stop) for span in others)])

    def scales(self, name: str, spans: Sequence[range]) -> Tensor:
        scale_name, (height, _), (rows, columns) = self._scale_names[name], self.specs[name].shape, spans
        scales = self._stored[scale_name].mapped().to(torch.float32, copy=True)
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        if len(scales) != height:
            scales = scales.repeat_interleave(FP8_BLOCK if len(scales) > 1 else height, 0)
        if scales.shape[1] > 1:
            scales = scales[:, columns.start // FP8_BLOCK : -(-columns.stop // FP8_BLOCK)]
        return scales[rows.start : rows.stop]

    def _extents(self, name: str, shard: Shard) -> list[Extent]:
        """Ranks that divide the columns need the same rows, which their shared page cache fetches once."""
        rows = self._stored[name].rows(self.specs[name].spans(shard)[0])
        return [rows.extent, self._stored[self._scale_names[name]].extent] if self.is_fp8(name) else [rows.extent]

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
            if (scales := self._stored.get(scale_name)) and scales.shape in shapes and scales.dtype in DTYPES:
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
