"""A checkpoint as transformers' own layers, for work that needs attention maps, activations or gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import kl_div, scaled_dot_product_attention

from ..configs.blueprint import Blueprint
from ..configs.budget import size_text
from ..configs.errors import OctavoError
from ..configs.retention import Retention
from ..configs.tensors import weight_bytes
from ..engine.device import open_device
from ..models.sources import CheckpointSource

BLOCK = 128  # queries whose scores, or positions whose logits, exist at once

# Sees the scores of a block of queries: [heads, queries, keys].
Observer = Callable[[Tensor], None]


def _visible(retention: Retention, first: int, end: int, device: torch.device) -> Tensor:
    """[queries, keys], for the queries from `first` to `end`."""
    keys = torch.arange(end, device=device)
    queries = keys[first:, None]
    return (keys <= queries) & ((keys < retention.sink) | (queries - keys < retention.recent))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    scaling: float,
    retention: Retention,
    observer: Observer | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """One sequence, [1, heads, tokens, dim], in memory that is linear in its length."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    if retention.is_full and observer is None and key.shape == value.shape:
        output = scaled_dot_product_attention(query, key.to(query), value.to(query), is_causal=True, scale=scaling)
        return output.transpose(1, 2), None
    output = value.new_empty(value.shape[1:])
    for first in range(0, query.shape[2], BLOCK):
        end = min(first + BLOCK, query.shape[2])
        with torch.autocast(query.device.type, enabled=False):
            scores = (query[0, :, first:end].float() * scaling) @ key[0, :, :end].float().mT
        scores.masked_fill_(~_visible(retention, first, end, scores.device), -torch.inf)
        output[:, first:end] = scores.softmax(-1).to(value) @ value[0, :, :end]
        if observer:
            observer(scores)
    return output.transpose(0, 1)[None], None


transformers.AttentionInterface.register("octavo", _attend)


@dataclass(frozen=True)
class Trace:
    """One passage through the model."""

    inputs: list[Tensor]  # of each layer, [1, tokens, hidden]
    final: Tensor  # what the head reads


class DenseModel:
    """Runs passages of one length. Any layer's attention can be swapped, with no second copy of the rest."""

    def __init__(self, blueprint: Blueprint, length: int) -> None:
        settings, checkpoint, architecture = blueprint.settings, blueprint.checkpoint, blueprint.model
        if architecture.weight_format != "plain":
            raise OctavoError(f"{checkpoint.name} has FP8 weights. This tool needs the unquantized checkpoint.")
        if isinstance(checkpoint.read_json("config.json").get("num_key_value_heads"), list):
            raise OctavoError(f"{checkpoint.name} is a hybrid already. Name the checkpoint that it came from.")
        target = open_device(settings.device)
        dtype = target.pick_dtype(blueprint)
        if settings.dtype == "auto" and dtype == torch.float16:
            dtype = torch.bfloat16  # small gradients vanish in fp16
        if (needed := weight_bytes(architecture, dtype.itemsize)) > (free := target.free_bytes()):
            raise OctavoError(
                f"The weights need {size_text(needed)} on one device, and {target.name} has {size_text(free)}."
            )
        CheckpointSource(checkpoint, architecture)  # transformers would fill a missing tensor with noise
        device = target.torch_device
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                checkpoint.folder,
                dtype=dtype,
                attn_implementation="octavo",
                trust_remote_code=False,
                use_safetensors=True,
            )
            self.model.requires_grad_(False).to(device)
        except Exception as error:  # transformers, safetensors and torch each raise their own
            raise OctavoError(f"Cannot load {checkpoint.name}: {' '.join(str(error).split())}") from None
        self.device, self.dtype, self.shapes = device, dtype, architecture.attention_shapes
        self.layers: list[Any] = list(self.model.model.layers)
        self.originals: list[Any] = [layer.self_attn for layer in self.layers]
        positions = torch.arange(length, device=device)[None]
        self.rope = self.model.model.rotary_emb(self.model.lm_head.weight, positions)

    def attention(self, index: int, hidden: Tensor, module: Any = None, **options: Any) -> Tensor:
        """What the layer's attention, or `module` in its place, adds to `hidden`, the layer's input."""
        options = {"retention": self.shapes[index].retention, **options}
        # Attention that is being trained keeps fp32 weights.
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            normed = self.layers[index].input_layernorm(hidden)
            module = module or self.originals[index]
            return module(normed, position_embeddings=self.rope, attention_mask=None, **options)[0]

    def embed(self, passage: Sequence[int]) -> Tensor:
        return self.model.model.embed_tokens(torch.tensor([passage], device=self.device))

    def walk(
        self, hidden: Tensor, start: int = 0, swapped: Mapping[int, Any] = {}, retentions: Sequence[Retention] = ()
    ) -> Iterator[Tensor]:
        """From the input of layer `start`: each layer's input, and last what the head reads."""
        for index, layer in list(enumerate(self.layers))[start:]:
            yield hidden
            retention = retentions[index] if retentions else self.shapes[index].retention
            hidden = hidden + self.attention(index, hidden, swapped.get(index), retention=retention)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        yield self.model.model.norm(hidden)

    def trace(self, passage: Sequence[int]) -> Trace:
        *inputs, final = self.walk(self.embed(passage))
        return Trace(inputs, final)

    def divergences(self, reference: Tensor, final: Tensor) -> Iterator[Tensor]:
        """Parts that sum to the mean KL of `final`'s next tokens from `reference`'s."""
        for blocks in zip(reference[0].split(BLOCK), final[0].split(BLOCK), strict=True):
            wanted, got = (self.model.lm_head(block).float().log_softmax(-1) for block in blocks)
            yield kl_div(got, wanted, reduction="sum", log_target=True) / final.shape[1]

    def damage(
        self, probes: Sequence[Trace], swapped: Mapping[int, Any] = {}, retentions: Sequence[Retention] = ()
    ) -> float:
        """Mean KL from the unchanged model, on each passage's second half."""
        start, total = min(swapped, default=0), 0.0
        for probe in probes:
            *_, final = self.walk(probe.inputs[start], start, swapped, retentions)
            half = final.shape[1] // 2
            total += float(sum(self.divergences(probe.final[:, half:], final[:, half:])))
        return total / len(probes)
