"""Runs the self-check's parts, and stops the start if one of them is off."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from ...configs.errors import OctavoError
from ...configs.layout import CacheLayout
from ...configs.log import log
from ...configs.settings import EngineSettings
from ...kernels.backend import Draws
from ...models.decoder import Decoder
from ...models.mlp import Mixture
from ...scheduler.step import Transfer
from ..device import Device
from ..driver import driver_cuda_version
from ..host_tier import HostTier
from ..staging import upload
from .attention import AttentionCheck
from .layers import check_experts, check_linear_layers

SAMPLED_ROWS = 64  # so many that each of three tokens is drawn, but for a chance of 1 in 10^9


class Part(NamedTuple):
    name: str
    check: Callable[[], list[float]]  # errors, as shares of their bounds
    avoided_by: str | None = None  # the flag with which the server does not use what it checks


@torch.inference_mode()
def self_check(
    model: Decoder, layout: CacheLayout, device: Device, settings: EngineSettings, most_tokens: int
) -> dict[str, float]:
    """Returns each part's worst error as a share of its bound, or raises OctavoError if any is over it.

    It touches no state of the engine's and talks to no other rank. `most_tokens` is a step's.
    """
    began, shares, flags = time.perf_counter(), dict[str, float](), dict[str, str | None]()
    for part in _parts(model, layout, device, settings, most_tokens):
        try:
            shares[part.name] = float(np.max([shares.get(part.name, 0), *part.check()]))  # NumPy's keeps a NaN
            flags[part.name] = part.avoided_by
        except torch.OutOfMemoryError:
            log.warning("The self-check skips %s, for lack of GPU memory.", part.name)
        except Exception as error:
            log.exception("The self-check could not run.")
            raise _refusal(device, [_failure(part.name, type(error).__name__, part.avoided_by)]) from None
    if failures := [_failure(name, _how_far(share), flags[name]) for name, share in shares.items() if not share <= 1]:
        raise _refusal(device, failures)
    log.info("The self-check passed in %.1f s", time.perf_counter() - began)
    return shares


def _parts(
    model: Decoder, layout: CacheLayout, device: Device, settings: EngineSettings, most_tokens: int
) -> Iterator[Part]:
    """Without those that the settings turn off."""
    generator = torch.Generator(device.torch_device).manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = model.norm.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device.torch_device)

    exact_cache = None if layout.format == "auto" else "--kv-cache-dtype auto"
    # Layers differ in their kernels only by these.
    kinds = {(layer.shape.kv_heads, layer.shape.retention.is_full): index for index, layer in enumerate(layout.layers)}
    for (_, is_full), layer in kinds.items():
        attention = AttentionCheck(model, layout, layer, device, random)
        yield Part("prefill", attention.prefill, exact_cache)
        yield Part("decode", attention.decode, exact_cache)
        if settings.speculation and not settings.enforce_eager:
            yield Part("drafts", attention.drafts, "--no-speculation")
        if settings.prefix_attention and is_full:
            yield Part("a shared prefix", attention.shared_prefix, "--no-prefix-attention")
        if not settings.enforce_eager:
            yield Part("a replayed graph", attention.replayed_graph, "--enforce-eager")
    yield Part("linear layers", partial(check_linear_layers, model, random, most_tokens))
    if mixture := next((block.mlp for block in model.blocks if isinstance(block.mlp, Mixture)), None):
        yield Part("experts", partial(check_experts, mixture, random, most_tokens))
    yield Part("sampling", partial(_check_sampling, model, device))
    if settings.prefix_caching and settings.host_cache_gb != 0:
        yield Part("a page's round trip", partial(_check_round_trip, device, layout.page_bytes), "--host-cache-gb 0")


def _check_sampling(model: Decoder, device: Device) -> list[float]:
    """Four tokens have all of the probability, about 0.29, 0.26, 0.24 and 0.21. Each filter must keep three."""
    dice = np.random.default_rng(0)
    likeliest = dice.choice(model.vocab_size, 4, replace=False).tolist()
    logits = torch.zeros(SAMPLED_ROWS, model.vocab_size, device=device.torch_device)
    for rank, token in enumerate(likeliest):
        logits[:, token].fill_(30 - 0.1 * rank)
    unfiltered = {"temperature": np.float32(1), "top_k": np.int32(0), "top_p": np.float32(1), "min_p": np.float32(0)}
    shares = []
    for name, value, kept in (("temperature", 0, 1), ("top_k", 3, 3), ("top_p", 0.65, 3), ("min_p", 0.78, 3)):
        arrays = {field: np.full(SAMPLED_ROWS, default) for field, default in unfiltered.items()}
        arrays[name][:] = value
        arrays["key_low"], arrays["key_high"] = dice.integers(1 << 31, size=(2, SAMPLED_ROWS), dtype=np.int32)
        drawn = model.backend.sample(logits, Draws(**upload(device, arrays))).tolist()
        shares.append(0 if set(drawn) == set(likeliest[:kept]) else math.inf)
    return shares


def _check_round_trip(device: Device, page_bytes: int) -> list[float]:
    """A host that cannot pin or copy is no fault here: the host tier says so, and its pages are computed again."""
    pages = np.zeros((2, page_bytes), np.uint8)
    pages[0] = np.random.default_rng(0).integers(256, size=page_bytes, dtype=np.uint8)
    arena = device.upload(pages.copy())
    host = HostTier(device, arena, page_bytes, list)
    host.memory.grow(1)
    host.memory.wait()
    if not host.memory.pages:
        return []
    for transfer in (Transfer(0, True, [(0, 0)]), Transfer(1, False, [(1, 0)])):
        host.start([transfer])
        while not (ended := host.poll(True, 0).ended):
            pass
        if ended[transfer.id] is None:
            return []
    return [0 if np.array_equal(arena[1].cpu(), pages[0]) else math.inf]


def _how_far(share: float) -> str:
    return f"off by {share:.1f} times the bound" if math.isfinite(share) else "a wrong result"


def _failure(part: str, cause: str, flag: str | None) -> str:
    return f"{part} ({cause}; {flag} avoids it)" if flag else f"{part} ({cause})"


def _refusal(device: Device, failures: list[str]) -> OctavoError:
    driver = ".".join(map(str, driver_cuda_version() or ["none"]))
    return OctavoError(
        f"The self-check failed on {device.name}, so answers could be wrong: {', '.join(failures)}. This is torch "
        f"{torch.__version__} and Triton {triton.__version__}, on a driver for CUDA {driver}. Try the versions in "
        "constraints.txt or another GPU, and report it. --no-self-check starts without the check."
    )
