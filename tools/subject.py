"""The model that a tool is asked about, from its config alone."""

from dataclasses import dataclass, replace
from typing import Any

from ..configs.architecture import Architecture
from ..configs.budget import cache_layout
from ..configs.checkpoint import Checkpoint
from ..configs.errors import OctavoError
from ..configs.families import read_architecture
from ..configs.layout import CacheLayout
from ..configs.settings import EngineSettings
from ..configs.tensors import Shard


@dataclass(frozen=True)
class Subject:
    settings: EngineSettings
    checkpoint: Checkpoint
    model: Architecture

    @classmethod
    def find(cls, settings: EngineSettings) -> "Subject":
        checkpoint = Checkpoint.find(settings.model, settings.revision)
        return cls(settings, checkpoint, read_architecture(checkpoint.read_json("config.json")))

    def check_length(self, flag: str, length: int) -> None:
        if length > self.model.max_length:
            raise OctavoError(f"{flag} {length} is over the model's context of {self.model.max_length}.")

    def using(self, **changes: Any) -> "Subject":
        return replace(self, settings=self.settings.model_copy(update=changes))

    def layout(self, itemsize: int, ranks: int = 1) -> CacheLayout:
        return cache_layout(self.settings, self.model, itemsize, Shard(0, ranks))

    def request_bytes(self, length: int, itemsize: int, ranks: int = 1) -> int:
        """The most that a request of `length` tokens holds on one rank while it decodes."""
        layout = self.layout(itemsize, ranks)
        return layout.peak_pages(length, 1) * layout.page_bytes + layout.tail_bytes(1, 0)
