"""The gated MLP, alone or as a mixture of experts."""

import torch
from torch import Tensor

from ..configs.architecture import Experts
from .loader import Loader


class Mlp:
    def __init__(self, loader: Loader, name: str) -> None:
        self.backend = loader.backend
        self.gate_up = loader.linear(f"{name}.gate_proj", f"{name}.up_proj", gated=True)
        self.down = loader.linear(f"{name}.down_proj")

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.linear(self.backend.linear(x, self.gate_up), self.down)


class Mixture:
    def __init__(self, loader: Loader, name: str, experts: Experts) -> None:
        self.backend, self.routing = loader.backend, experts.routing
        self.router = loader.linear(f"{name}.gate")
        bias_name = f"{name}.gate.e_score_correction_bias"
        self.selection_bias = loader.tensor(bias_name, torch.float32) if experts.selection_bias else None
        gate, up, down = experts.projections
        modules = [f"{name}.experts.{expert}" for expert in range(self.routing.experts)]
        self.gate_up = loader.experts([(f"{module}.{gate}", f"{module}.{up}") for module in modules], gated=True)
        self.down = loader.experts([(f"{module}.{down}",) for module in modules])
        self.shared = Mlp(loader, f"{name}.shared_experts") if experts.shared_size else None

    def __call__(self, x: Tensor) -> Tensor:
        picks, weights = self.backend.route(self.backend.logits(x, self.router), self.selection_bias, self.routing)
        out = self.backend.experts(x, picks, weights, self.gate_up, self.down)
        return out.add_(self.shared(x)) if self.shared else out
