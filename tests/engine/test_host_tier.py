"""How the host tier grows, and how its copies are queued."""

import pytest
import torch
from octavo.configs import budget
from octavo.configs.budget import GIB
from octavo.configs.layout import AttentionShape, plan_layout
from octavo.configs.retention import Retention
from octavo.configs.settings import EngineSettings
from octavo.engine import host_memory
from octavo.engine.device import Device, PassedMark
from octavo.engine.host_tier import HostTier
from octavo.scheduler.step import Transfer
from support.running import answer, random_tokens, requests_for, start

PAGES, PAGE_BYTES, STREAM_ENTRIES = 3000, 8, 1000


class QueuedMark(PassedMark):
    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def query(self):
        return self not in self.stream

    def synchronize(self):
        while not self.query():
            if isinstance(entry := self.stream.pop(0), tuple):
                entry[0].copy_(entry[1])


class QueueingDevice(Device):
    """Its copies wait in a stream until the host waits for them. Batch number `failing` is refused."""

    def __init__(self, failing=None):
        super().__init__()
        self.stream, self.batches, self.failing = [], [], failing

    def transfer(self, copies, to_host, after):
        self.batches.append(len(copies))
        if len(self.batches) == self.failing:
            raise RuntimeError("the copy failed")
        self.stream += [after, None, *copies, end := QueuedMark(self.stream)]
        assert len(self.stream) < STREAM_ENTRIES, "a real stream would block"
        return PassedMark(), end


def restore(device, transfers):
    """Each transfer lists (device page, host page). Returns the arena, the host's pages, and what ended."""
    arena = torch.zeros(PAGES, PAGE_BYTES, dtype=torch.uint8)
    tier, ended = HostTier(device, arena, PAGES * PAGE_BYTES, list), {}
    tier.memory.grow(PAGES)
    tier.memory.wait()
    stored = torch.stack([slab[row].random_(1, 256) for slab, row in tier.memory.pages])
    tier.start([Transfer(index, False, pages) for index, pages in enumerate(transfers)])
    for _ in range(PAGES):
        ended |= tier.poll(True, 0).ended
    assert not device.stream
    return arena, stored, ended


@pytest.mark.parametrize("size", [PAGES, 1], ids=["one long", "many short"])
def test_scattered_restores_never_fill_the_stream(size):
    pages = [(page, PAGES - 1 - page) for page in range(PAGES)]
    transfers = [pages[first : first + size] for first in range(0, PAGES, size)]
    arena, stored, ended = restore(QueueingDevice(), transfers)
    assert torch.equal(arena, stored.flip(0))
    assert len(ended) == len(transfers) and None not in ended.values()


def test_neighbours_take_one_copy_within_a_slab(monkeypatch):
    monkeypatch.setattr(host_memory, "SLAB_BYTES", 1000 * PAGE_BYTES)
    pages = [(page, page + 500) for page in reversed(range(2000)) if page != 700]
    arena, stored, _ = restore(device := QueueingDevice(), [pages])
    assert device.batches == [4]  # cut at two slabs' ends, and at the gap
    assert all(torch.equal(arena[page], stored[copy]) for page, copy in pages)
    assert not arena[700].any() and not arena[2000:].any()


def test_a_transfer_fails_whole_when_one_batch_does_and_the_next_is_unharmed():
    first, second = ([(page, PAGES - 1 - page) for page in pages] for pages in (range(2000), range(2000, PAGES)))
    arena, stored, ended = restore(QueueingDevice(failing=7), [first, second])
    assert ended[0] is None and ended[1] is not None
    assert torch.equal(arena[2000:], stored.flip(0)[2000:])


def test_a_document_goes_to_the_host_and_back_in_few_copies(tiny):
    device = QueueingDevice()
    engine = start(tiny("llama"), twin=device, kv_cache_tokens=4096, host_cache_gb=0.01)
    for seed in (0, 1, 2):
        answer(engine, requests_for([random_tokens(3000, seed)], 1))
    before, device.batches = engine.stats(), []
    answer(engine, requests_for([random_tokens(3000, 0)], 1))
    restored_pages = (engine.stats().host_hit_tokens - before.host_hit_tokens) // 32
    assert restored_pages > 90 and sum(device.batches) < restored_pages / 3


def test_the_default_tier_is_pinned_as_the_pool_fills(tiny, monkeypatch):
    monkeypatch.setattr(host_memory, "SLAB_BYTES", 1)
    on_a_gpu = budget.host_tier_bytes
    monkeypatch.setattr(budget, "host_tier_bytes", lambda *sizes: on_a_gpu(*sizes[:3], True, sizes[4]))
    engine, pinned = start(tiny("llama"), kv_cache_tokens=4096, host_cache_gb=None), []
    for seed in range(30):
        answer(engine, requests_for([random_tokens(1023, seed)], 1))
        engine.worker.host.memory.wait()
        pinned.append(len(engine.worker.host.memory.pages) / engine.info.device_pages)
        if seed == 10:
            assert answer(engine, requests_for([random_tokens(1023, 0)], 1))[0].cached == 1022
    assert pinned[:2] == [0, 0] and 0 < pinned[3] < 1 and pinned[-1] == budget.HOST_TIER_POOLS


@pytest.mark.parametrize(("ram", "expected"), [(2000, 4 * 50), (100, 40)])
def test_the_default_limit_is_a_few_pools_within_a_share_of_the_ram(ram, expected):
    layout = plan_layout([AttentionShape(32, 8, 128, 128, Retention())] * 32, "auto", 2)
    pages = 50 * GIB // layout.page_bytes
    assert budget.host_tier_bytes(EngineSettings(model="m"), layout, pages, True, ram * GIB) == expected * GIB


def test_the_host_tier_stops_growing_when_others_take_the_ram(tiny, monkeypatch):
    readings = iter([3 << 30, 3 << 30, 1 << 29])
    monkeypatch.setattr(host_memory, "free_ram", lambda: next(readings))
    engine = start(tiny("llama"), host_cache_gb=1)
    answer(engine, requests_for([random_tokens(200)]))
    assert engine.scheduler.cache.offload.host.size * engine.info.page_bytes == 1 << 28
