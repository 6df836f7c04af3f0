"""The number format of a checkpoint's weights, from the files that may describe it."""

import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from .architecture import WeightFormat
from .checkpoint import MODELOPT_CONFIG
from .errors import OctavoError
from .model_config import ModelConfig, refuse, validate

SUPPORTED = "Octavo loads unquantized weights, and FP8 (e4m3) scaled by tensor, channel or 128x128 block"


class WeightRule(BaseModel):
    type: str | None = None
    num_bits: int | None = None
    strategy: str | None = None
    block_structure: Any = None


class Group(BaseModel):
    weights: WeightRule | None = None


class Quantization(BaseModel):
    quant_method: str | None = None
    # fp8
    fmt: str = "e4m3"
    weight_block_size: Any = None
    # compressed-tensors
    config_groups: dict[str, Group] = {}
    sparsity_config: dict[str, Any] | None = None


def weight_format(config: ModelConfig) -> WeightFormat:
    key = "quantization_config" if config.quantization_config else "compression_config"
    if not (given := getattr(config, key)):
        return "plain"
    quantization = validate(Quantization, given, key)
    found, blocks = repr(quantization.quant_method), None
    if quantization.quant_method == "fp8":
        found = f"fp8 {quantization.fmt}"
        blocks = [quantization.weight_block_size] if quantization.fmt == "e4m3" else None
    elif quantization.quant_method == "compressed-tensors":
        rules = [group.weights or WeightRule() for group in quantization.config_groups.values()]
        kinds = {f"{rule.type}{rule.num_bits} by {rule.strategy}" for rule in rules}
        found = f"compressed-tensors {', '.join(sorted(kinds))}"
        if (sparsity := (quantization.sparsity_config or {}).get("format", "dense")) != "dense":
            found = f"compressed-tensors {sparsity}"
        elif kinds and kinds <= {"float8 by tensor", "float8 by channel", "float8 by block"}:
            blocks = [rule.block_structure for rule in rules]
    if blocks is None or any(block not in (None, [128, 128]) for block in blocks):
        refuse(f"the {key} {found}{f' in blocks of {blocks[0]}' if blocks else ''} is not supported. {SUPPORTED}")
    return "fp8_block" if any(blocks) else "fp8"


def check_modelopt(description: Mapping[str, Any], declared: WeightFormat) -> None:
    """NVIDIA ModelOpt describes its weights in a file of its own, and config.json may say nothing of them."""
    quantization = description.get("quantization", description)
    algorithm = quantization.get("quant_algo") if isinstance(quantization, dict) else quantization
    # With no algorithm, only the cache was calibrated.
    if algorithm is not None and (algorithm, declared) != ("FP8", "fp8"):
        raise OctavoError(
            f"{MODELOPT_CONFIG}: NVIDIA ModelOpt's quant_algo {reprlib.repr(algorithm)} is not supported. "
            f"{SUPPORTED}, as the quantization_config of config.json describes it."
        )
