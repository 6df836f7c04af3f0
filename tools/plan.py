"""`octavo plan`: what a model and its cache take, and what fits a GPU. From the config alone, with no torch."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal, get_args

from rich.console import RenderableType

from ..configs import budget, tensors
from ..configs.architecture import Architecture
from ..configs.blueprint import Blueprint
from ..configs.budget import GIB, size_text
from ..configs.errors import OctavoError
from ..configs.settings import MOST_SEQS, CacheFormat, EngineSettings
from ..configs.tensors import Shard, rank_counts, tensor_specs
from .gpus import Gpu
from .output import table

Priority = Literal["balanced", "latency", "accuracy"]
LONG_CONTEXT = 8192
weight_bytes = cache(tensors.weight_bytes)  # DeepSeek-V3 has 45,000 tensors to count


def recommend_attention(priority: Priority, context: int) -> str:
    if priority == "latency":
        return "MQA"
    if context > LONG_CONTEXT:
        return "GQA with 4 to 8 KV heads"
    return "MHA, or GQA with 16 or more KV heads" if priority == "accuracy" else "GQA with 8 KV heads"


@dataclass(frozen=True)
class Planner:
    blueprint: Blueprint
    gpu: Gpu
    context: int
    batch: int

    @property
    def itemsize(self) -> int:
        """A GPU runs every checkpoint in 16 bits unless it is told otherwise."""
        return 4 if self.blueprint.settings.dtype == "float32" else 2

    def fit(self, cache_format: str, ranks: int) -> dict[str, Any] | None:
        """Sizes are of one GPU. None if the model or the GPU cannot use the format."""
        blueprint, shard = self._serving(cache_format), Shard(0, ranks)
        settings, model = blueprint.settings, blueprint.model
        if cache_format == "fp8" and not self.gpu.fp8:
            return None
        try:
            layout = blueprint.layout(self.itemsize, shard)
        except OctavoError:
            return None
        weights = weight_bytes(model, self.itemsize, shard)
        limits = budget.batch_limits(settings, int(self.gpu.gib * GIB))
        taken = weights + layout.tail_bytes(*limits) + self._working_bytes(limits, ranks)
        pages = max(0, int(settings.gpu_memory_utilization * self.gpu.gib * GIB) - taken) // layout.page_bytes
        if settings.kv_cache_tokens:
            pages = min(pages, layout.pages_holding(settings.kv_cache_tokens))
        admits_one = pages >= layout.peak_pages(self.context, limits.tokens)
        request_bytes = blueprint.request_bytes(self.context, self.itemsize, shard)
        step_bytes = weights * self._share_read + self.batch * request_bytes
        return {
            "format": cache_format,
            "gpus": ranks,
            "weight_bytes": weights,
            "kv_bytes_per_token": layout.token_bytes,
            "kv_bytes": self.batch * request_bytes,
            "pool_bytes": pages * layout.page_bytes,
            "tokens": layout.tokens_held(pages),
            "requests": pages // layout.peak_pages(self.context, 1) if admits_one else 0,
            "decode_tokens_per_s": self.batch * self.gpu.gb_per_s * 1e9 / step_bytes,
        }

    def _serving(self, cache_format: str) -> Blueprint:
        """With limits that let the batch run at once, since they take memory too."""
        blueprint = self.blueprint.using(kv_cache_dtype=cache_format)
        limits, rows = budget.batch_limits(blueprint.settings, int(self.gpu.gib * GIB)), min(self.batch, MOST_SEQS)
        if rows > limits.tokens:
            blueprint = blueprint.using(max_num_batched_tokens=rows)
        return blueprint.using(max_num_seqs=rows) if rows > limits.rows else blueprint

    def _working_bytes(self, limits: budget.BatchLimits, ranks: int) -> int:
        """An estimate of what the server measures at start: a full step's activations and logits, and slack."""
        model = self.blueprint.model
        picks = max(layer.experts.routing.top_k if layer.experts else 0 for layer in model.layers)
        values = (6 + picks) * model.hidden_size + 3 * model.mlp_size // ranks
        return limits.tokens * values * self.itemsize + 3 * limits.rows * model.vocab_size * 4 + GIB

    @cached_property
    def _share_read(self) -> float:
        """Of the weights, in one decode step: no embedding table, and only the experts that rows pick."""
        model = self.blueprint.model
        total = sum(math.prod(spec.shape) for spec in tensor_specs(model).values())
        unread = 0 if model.tied_embeddings else model.vocab_size * model.hidden_size
        for experts in filter(None, (layer.experts for layer in model.layers)):
            count, picks = experts.routing.experts, experts.routing.top_k
            unread += count * (1 - picks / count) ** self.batch * 3 * experts.size * model.hidden_size
        return 1 - unread / total

    def attention_types(self) -> Iterator[dict[str, Any]]:
        def sizes(name: str, variant: Architecture) -> dict[str, Any]:
            blueprint = replace(self.blueprint, model=variant)
            return {
                "attention": f"{name} (this model)" if variant == model else name,
                "kv_bytes_per_token": blueprint.layout(self.itemsize).token_bytes,
                "kv_bytes": self.batch * blueprint.request_bytes(self.context, self.itemsize),
            }

        model, first = self.blueprint.model, self.blueprint.model.layers[0].attention
        own, unfolded = {shape.kv_heads for shape in model.attention_shapes}, {}
        if model.latent or len(own) > 1:
            yield sizes("MLA" if model.latent else "hybrid", model)
        if latent := model.latent:
            unfolded = {"key_dim": latent.nope_dim + first.key_dim, "value_dim": latent.value_dim, "latent": False}
        groups = max(count for count in range(1, 9) if count == 1 or (first.heads % count == 0 and count < first.heads))
        for count in sorted({first.heads, groups, 1} | own, reverse=True):
            name = "MHA" if count == first.heads else "MQA" if count == 1 else f"GQA, {count} KV heads"
            layers = (
                replace(each, attention=replace(each.attention, kv_heads=count, **unfolded)) for each in model.layers
            )
            yield sizes(name, replace(model, layers=tuple(layers), latent=None))

    def choose(self, priority: Priority) -> dict[str, Any] | None:
        """The fewest GPUs that hold the batch. int8 comes before more GPUs, as it changes results very little."""
        settings = self.blueprint.settings
        formats = ["auto"] if priority == "accuracy" else ["auto", "int8"]
        if "kv_cache_dtype" in settings.model_fields_set:
            formats = [settings.kv_cache_dtype]
        counts = rank_counts(self.blueprint.model)
        if "tensor_parallel_size" in settings.model_fields_set:
            counts = [settings.tensor_parallel_size]
        least = weight_bytes(self.blueprint.model, self.itemsize) / (self.gpu.gib * GIB)
        counts = [ranks for ranks in counts if ranks >= least]
        fits = (self.fit(cache_format, ranks) for ranks in counts for cache_format in formats)
        return next((fit for fit in fits if fit and fit["requests"] >= self.batch), None)

    def command(self, fit: dict[str, Any]) -> str:
        blueprint = self._serving(fit["format"]).using(tensor_parallel_size=fit["gpus"], max_model_len=self.context)
        flags = blueprint.settings.model_dump(exclude_defaults=True, exclude={"device", "backend"})  # it is for a GPU
        words = ["octavo", "serve", flags.pop("model")]
        for name, value in flags.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                text = ",".join(f"{each:.10g}" for each in value) if isinstance(value, list) else str(value)
                words += [f"--{flag}", text]
        return shlex.join(words)


def run(settings: EngineSettings, gpu: Gpu, context: int | None, batch: int, priority: Priority) -> dict[str, Any]:
    blueprint = Blueprint.find(settings)
    model = blueprint.model
    context = context or settings.max_model_len or min(LONG_CONTEXT, model.max_length)
    blueprint.check_length("--context", context)
    if not gpu.fp8 and (model.weight_format != "plain" or settings.kv_cache_dtype == "fp8"):
        raise OctavoError(f"The {gpu.name} cannot compute in FP8, which this checkpoint or cache format needs.")
    planner = Planner(blueprint, gpu, context, batch)
    whole, choice = blueprint.layout(planner.itemsize), planner.choose(priority)
    ranks = choice["gpus"] if choice else settings.tensor_parallel_size
    return {
        "model": settings.model,
        "context": context,
        "batch": batch,
        "weight_bytes": weight_bytes(model, planner.itemsize),
        "kv_bytes_per_token": whole.token_bytes,
        "kv_bytes": batch * blueprint.request_bytes(context, planner.itemsize),
        "gpu": gpu._asdict() | {"count": ranks},
        "formats": [fit for name in get_args(CacheFormat) if (fit := planner.fit(name, ranks))],
        "attention_types": list(planner.attention_types()),
        "priority": priority,
        # The tree knows only head counts, and MLA keeps every head for about the cache of two.
        "recommended_attention": "MLA" if model.latent else recommend_attention(priority, context),
        "command": planner.command(choice) if choice else None,
    }


def render(report: dict[str, Any]) -> list[RenderableType]:
    gpu, load = report["gpu"], f"{report['batch']:,} x {report['context']:,} tokens"
    formats = [
        [
            fit["format"].replace("auto", "auto (exact)"),
            size_text(fit["kv_bytes_per_token"]),
            size_text(fit["kv_bytes"]),
            f"{fit['tokens']:,}",
            f"{fit['requests']:,}",
            f"{fit['decode_tokens_per_s']:,.0f}" if fit["requests"] >= report["batch"] else "-",
        ]
        for fit in report["formats"]
    ]
    types = [
        [each["attention"], size_text(each["kv_bytes_per_token"]), size_text(each["kv_bytes"])]
        for each in report["attention_types"]
    ]
    each = "\non each" * (gpu["count"] > 1)
    first, capacity = report["formats"][0], ["Tokens\nthat fit", "Requests\nthat fit", "Decode limit\ntok/s"]
    return [
        f"{report['model']}: {size_text(report['weight_bytes'])} of weights, and "
        f"{size_text(report['kv_bytes'])} of cache for {load}.\n",
        table(
            f"{gpu['count']} x {gpu['name']}, each with {size_text(first['weight_bytes'])} of weights and a pool "
            f"of about {size_text(first['pool_bytes'])}",
            ["Cache format", f"A token{each}", f"The batch{each}", *capacity],
            formats,
        ),
        table("With other attention" + ", before sharding" * bool(each), ["Attention", "A token", "The batch"], types),
        f"When choosing a model for this context and --priority {report['priority']}, "
        f"the usual pick is {report['recommended_attention']}.\n",
        report["command"]
        or f"{load} do not fit. Lower --batch or --context, leave out any --kv-cache-tokens, "
        "or try another --kv-cache-dtype or --gpu.",
    ]
