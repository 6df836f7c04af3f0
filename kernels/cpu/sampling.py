"""Draws a token from each row of logits, with no sort."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..backend import NO_TOKEN
from . import vectors as vec
from .jobs import Bytes, Floats, Ints
from .vectors import LANES, LOG2_E, device_function, load, store

LOWEST = float(np.finfo(np.float32).min)


class Sample(NamedTuple):
    logits: Floats
    stride: int
    vocabulary: int
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    key_low: Ints
    key_high: Ints
    out: Ints


@device_function
def _mix(x: np.uint32) -> np.uint32:
    x = np.uint32((x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    x = np.uint32((x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(x ^ x >> np.uint32(16))


@device_function
def _uniform(token: int, key_low: int, key_high: int) -> np.float32:
    bits = _mix(np.uint32(_mix(np.uint32(token ^ key_low)) + np.uint32(key_high)))
    return (np.float32(np.int32(bits >> np.uint32(9))) + np.float32(0.5)) * np.float32(2.0**-23)


@device_function
def _mass_above(logits: Floats, weights: Floats, count: int, floor: float) -> float:
    mass = 0.0
    for start in range(0, count, 64 * LANES):  # fp32 sums stay short
        sums = vec.splat(0)
        for i in range(start, min(start + 64 * LANES, count), LANES):
            sums += vec.where(load(logits + i) > floor, load(weights + i), 0)
        mass += vec.total(sums)
    return mass


@device_function
def _top_k_floor(logits: Floats, count: int, top_k: int, low: Any, high: Any) -> Any:
    """Bisects for a value that just the `top_k` largest logits and their ties exceed, or `low` if fewer do."""
    while True:
        middle = np.float32(low / 2 + high / 2)
        if not low < middle < high:
            return low
        above = vec.splat(0)
        for i in range(0, count, LANES):
            above += vec.where(load(logits + i) > middle, 1, 0)
        if vec.total(above) == top_k:
            return middle
        low, high = (middle, high) if vec.total(above) > top_k else (low, middle)


def sample(job: Sample, row: int, scratch: Bytes) -> None:
    count, source = job.vocabulary, job.logits + row * job.stride
    padded = (count + LANES - 1) & -LANES
    logits = vec.as_floats(scratch)
    weights, bounds = logits + padded, logits + 2 * padded
    vec.copy(source, logits, count, 1.0)
    store(logits + count, -math.inf)
    tops, poison = vec.splat(-math.inf), vec.splat(0)
    for i in range(0, padded, LANES):
        tops = vec.maximum(tops, load(logits + i))
        poison += vec.maximum(load(logits + i), 0) * 0  # NaN for NaN and +inf
    top, temperature = vec.largest(tops), job.temperature[row]
    if top == -math.inf or vec.total(poison) != 0:
        job.out[row] = NO_TOKEN
        return
    if temperature == 0:
        token = 0
        while not vec.any_lane(load(logits + token) >= top):
            token += LANES
        while logits[token] < top:
            token += 1
        job.out[row] = token
        return

    # Only logits above `floor` are still in the race. Those 2**-127 times as likely as the top never were.
    floor = np.nextafter(np.float32(max(top - 88.0 * temperature, LOWEST)), np.float32(-math.inf))
    if 0 < job.top_k[row] < count:
        floor = _top_k_floor(logits, padded, job.top_k[row], floor, top)
    scale = min(LOG2_E / temperature, -LOWEST)
    for i in range(0, padded, LANES):
        store(weights + i, vec.exp2((load(logits + i) - top) * scale))
    nucleus = job.top_p[row] * _mass_above(logits, weights, padded, floor)
    # The winner has the largest weight / -log(u). As -log(u) > 1 - u, few tokens need the logarithm.
    key_low, key_high = job.key_low[row], job.key_high[row]
    for token in range(padded):
        bounds[token] = weights[token] / (np.float32(1) - _uniform(token, key_low, key_high))

    # The winner among more tokens than top-p keeps is the winner among those, if it is one of them.
    # If it is not, neither is any token that is as unlikely.
    while True:
        winner, best = 0, 0.0
        for i in range(0, padded, LANES):
            if vec.any_lane(vec.where(load(logits + i) > floor, load(bounds + i), 0) > best):
                for token in range(i, i + LANES):
                    if logits[token] > floor and bounds[token] > best and weights[token] >= job.min_p[row]:
                        score = weights[token] / -math.log(float(_uniform(token, key_low, key_high)))
                        if score > best:
                            winner, best = token, score
        floor = logits[winner]
        if floor == top or job.top_p[row] >= 1 or _mass_above(logits, weights, padded, floor) < nucleus:
            job.out[row] = winner
            return
