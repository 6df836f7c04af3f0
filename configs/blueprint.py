"""A model and the settings that it runs with: all that is known before a weight is read."""

from dataclasses import dataclass, replace
from typing import Any

from .architecture import Architecture
from .checkpoint import MODELOPT_CONFIG, Checkpoint
from .errors import OctavoError
from .families import read_architecture
from .layer_budgets import apply_layer_budgets
from .layout import CacheLayout, plan_layout
from .quantization import check_modelopt
from .settings import EngineSettings
from .tensors import WHOLE, Shard, check_rank_count


@dataclass(frozen=True)
class Blueprint:
    settings: EngineSettings
    checkpoint: Checkpoint
    model: Architecture

    @classmethod
    def find(cls, settings: EngineSettings) -> "Blueprint":
        checkpoint = Checkpoint.find(settings.model, settings.revision)
        checkpoint.refuse_adapter()
        found = cls(settings, checkpoint, read_architecture(checkpoint.read_json("config.json")))
        check_modelopt(checkpoint.read_json(MODELOPT_CONFIG), found.model.weight_format)
        check_rank_count(found.model, settings.tensor_parallel_size)
        found.check_length("--max-model-len", found.max_length)
        return found

    @property
    def max_length(self) -> int:
        """The pool may turn out to hold less."""
        return self.settings.max_model_len or self.model.max_length

    def check_length(self, flag: str, length: int) -> None:
        if length > self.model.max_length:
            raise OctavoError(f"{flag} {length} is over the model's context of {self.model.max_length}.")

    def using(self, **changes: Any) -> "Blueprint":
        return replace(self, settings=self.settings.model_copy(update=changes))

    def layout(self, itemsize: int, shard: Shard = WHOLE) -> CacheLayout:
        shapes = [shard.attention(shape) for shape in self.model.attention_shapes]
        if self.settings.kv_cache_dtype == "int4" and (self.model.latent or shapes[0].key_dim % 16):
            raise OctavoError(
                "--kv-cache-dtype int4 does not support MLA, or a head size that 16 does not divide. int8 does."
            )
        return plan_layout(apply_layer_budgets(self.settings, shapes), self.settings.kv_cache_dtype, itemsize)

    def request_bytes(self, length: int, itemsize: int, shard: Shard = WHOLE) -> int:
        """The most that a request of `length` tokens holds on one rank while it decodes."""
        layout = self.layout(itemsize, shard)
        return layout.peak_pages(length, 1) * layout.page_bytes + layout.tail_bytes(1, 0)
