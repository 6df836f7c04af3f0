"""Throughput and latency, from the arrival times of streamed answers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ..configs.errors import OctavoError
from .client import Exchange

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Stream:
    """One finished request. A chunk may hold several tokens, so the counts are the server's `usage`."""

    sent: float
    chunks: list[float]  # when each arrived
    input_tokens: int
    cached_tokens: int
    output_tokens: int

    @classmethod
    def read(cls, exchange: Exchange) -> "Stream":
        chunks, usage = [], {}
        for arrived, event in exchange.events():
            usage = event.get("usage") or usage
            for choice in event.get("choices") or []:
                if choice.get("text") or not choice.get("finish_reason") or not chunks:
                    chunks.append(arrived)
        if not chunks or "completion_tokens" not in usage:
            raise OctavoError(f"{exchange.url} ended a stream without its usage, so tokens cannot be counted.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return cls(exchange.sent, chunks, usage.get("prompt_tokens", 0), cached, usage["completion_tokens"])


def summarize(turns: Sequence[Sequence[Stream]]) -> dict[str, Any]:
    streams = [stream for turn in turns for stream in turn]
    seconds = sum(max(one.chunks[-1] for one in turn) - min(one.sent for one in turn) for turn in turns)
    output_tokens = sum(stream.output_tokens for stream in streams)
    return {
        "requests": len(streams),
        "seconds": seconds,
        "input_tokens": sum(stream.input_tokens for stream in streams),
        "cached_tokens": sum(stream.cached_tokens for stream in streams),
        "output_tokens": output_tokens,
        "output_tokens_per_s": output_tokens / seconds,
        "decode_tokens_per_s": _decode_rate(streams),
        "first_token_ms": _percentiles(stream.chunks[0] - stream.sent for stream in streams),
        "inter_token_ms": _percentiles(
            (stream.chunks[-1] - stream.chunks[0]) / (stream.output_tokens - 1)
            for stream in streams
            if stream.output_tokens > 1
        ),
        "inter_chunk_ms": _percentiles(b - a for stream in streams for a, b in pairwise(stream.chunks)),
    }


def _decode_rate(streams: Sequence[Stream]) -> float | None:
    """While every stream is past its first token and none has ended, if there is such a time."""
    start, end = max(one.chunks[0] for one in streams), min(one.chunks[-1] for one in streams)
    if end <= start:
        return None
    # A stream's tokens after the first are taken as spread evenly over its chunks after the first.
    shares = (sum(start < at <= end for at in one.chunks) / (len(one.chunks) - 1) for one in streams)
    return sum(share * (one.output_tokens - 1) for share, one in zip(shares, streams, strict=True)) / (end - start)


def _percentiles(seconds: Iterable[float]) -> dict[str, float]:
    values = 1000 * np.fromiter(seconds, float)
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in PERCENTILES if len(values)}
