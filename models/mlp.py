"""The gated MLP, alone or as a mixture of experts."""

from dataclasses import replace

import torch
from torch import Tensor

from ..configs.architecture import Experts
from ..configs.tensors import MLP_PROJECTIONS
from .loader import Loader, Part


class Mlp:
    def __init__(self, loader: Loader, name: str) -> None:
        self.backend = loader.backend
        self.gate_up = loader.linear(f"{name}.gate_proj", f"{name}.up_proj", gated=True)
        self.down = loader.linear(f"{name}.down_proj")

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        return self.backend.linear(self.backend.linear(x, self.gate_up), self.down)


class Mixture:
    """Where it can, it cuts the shared MLP into further experts, which then take no launches of their own."""

    def __init__(self, loader: Loader, name: str, experts: Experts) -> None:
        self.backend, self.router = loader.backend, loader.linear(f"{name}.gate")
        bias_name = f"{name}.gate.e_score_correction_bias"
        self.selection_bias = loader.tensor(bias_name, torch.float32) if experts.selection_bias else None
        parts = [
            [Part(f"{name}.experts.{expert}.{projection}") for projection in experts.projections]
            for expert in range(experts.routing.experts)
        ]
        shared_parts = [
            [
                Part(f"{name}.shared_experts.{projection}", index, like.module)
                for projection, like in zip(MLP_PROJECTIONS, parts[0], strict=True)
            ]
            for index in range(experts.shared_size // experts.size)
        ]
        is_cut = all(loader.can_cut(part) for expert in shared_parts for part in expert)
        parts += shared_parts if is_cut else []
        self.routing = replace(experts.routing, shared=len(shared_parts) if is_cut else 0)
        self.gate_up = loader.experts([(gate, up) for gate, up, _ in parts], gated=True)
        self.down = loader.experts([(down,) for *_, down in parts])
        self.shared = None if is_cut else Mlp(loader, f"{name}.shared_experts")

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        logits = self.backend.logits(x, self.router)
        picks, weights = self.backend.route(logits, self.selection_bias, self.routing, slots)
        out = self.backend.experts(x, picks, weights, self.gate_up, self.down, self.routing.shared)
        return out.add_(self.shared(x, slots)) if self.shared else out
