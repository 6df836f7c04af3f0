"""Reading a checkpoint's files: the same bits as safetensors gives, for little work and bounded memory."""

import json
import os
import shutil
import threading
from pathlib import Path

import psutil
import pytest
import torch
from octavo.configs.checkpoint import Checkpoint
from octavo.configs.errors import OctavoError
from octavo.configs.families import read_architecture
from octavo.configs.tensors import WHOLE, Shard
from octavo.models import files, read_ahead
from octavo.models.sources import CheckpointSource
from safetensors.torch import save_file
from support.tiny import read_tensors


def open_source(folder, shard=WHOLE):
    checkpoint = Checkpoint.find(str(folder))
    return CheckpointSource(checkpoint, read_architecture(checkpoint.read_json("config.json")), shard)


def read(source, name, shard=WHOLE):
    spans = source.specs[name].spans(shard)
    source.fill(name, spans, out := torch.empty(*map(len, spans)))
    return out


@pytest.fixture
def cached(monkeypatch):
    """The extents that are read ahead."""
    extents = []
    monkeypatch.setattr(read_ahead, "cache", extents.append)
    return extents


def test_any_slice_in_any_order_has_the_stored_bits(tiny):
    source, stored = open_source(tiny("deepseek-v3")), read_tensors(tiny("deepseek-v3"))
    for name in sorted(source.specs):
        for shard in (Shard(1, 2), WHOLE, Shard(0, 2)):
            where = tuple(slice(span.start, span.stop) for span in source.specs[name].spans(shard))
            assert torch.equal(read(source, name, shard), stored[name][where]), name


@pytest.mark.parametrize("padding", [0, 1], ids=["aligned", "unaligned"])
def test_tensors_are_found_among_others_of_every_width(padding, tmp_path):
    tensors = {name: torch.rand(3, 5).to(dtype) for name, dtype in files.DTYPES.items()} | {"scalar": torch.tensor(2.0)}
    others = {str(dtype): torch.ones(7, dtype=dtype) for dtype in (torch.bool, torch.int8, torch.int64, torch.cfloat)}
    save_file(tensors | others | {"empty": torch.ones(0)}, path := tmp_path / "model.safetensors")
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    header = content[8 : 8 + size] + b" " * padding
    path.write_bytes(len(header).to_bytes(8, "little") + header + content[8 + size :])

    stored = files.read_header(path)
    for name, expected in tensors.items():
        found = stored[name].mapped()
        assert found.dtype == expected.dtype and found.data_ptr() % found.itemsize == 0
        assert torch.equal(found.double(), expected.double())


def test_each_header_is_parsed_once(tiny, monkeypatch):
    parsed, safe_open = [], files.safe_open
    monkeypatch.setattr(files, "safe_open", lambda path, *a, **k: parsed.append(path) or safe_open(path, *a, **k))
    source = open_source(tiny("deepseek-v3"))
    for name in source.specs:
        read(source, name)
    assert parsed == sorted(Path(tiny("deepseek-v3")).glob("*.safetensors"))


def test_reading_ahead_keeps_a_window_in_front_and_reads_nothing_twice(tiny, cached, monkeypatch):
    window, piece = 100_000, 5000
    monkeypatch.setattr(read_ahead, "WINDOW_BYTES", window)
    monkeypatch.setattr(read_ahead, "PIECE_BYTES", piece)
    monkeypatch.setattr(read_ahead, "THREADS", 1)
    source, used = open_source(tiny("deepseek-v3")), 0
    sizes = [4 * torch.Size(spec.shape).numel() for spec in source.specs.values()]
    assert sum(sizes) > 4 * window and not cached
    for name, size in zip(source.specs, sizes, strict=True):
        read(source, name), read(source, name)
        source._read_ahead._pool.submit(int).result()  # with one thread, what was queued before it has been read
        used += size
        assert min(sum(sizes), used + window - max(sizes)) <= sum(extent.size for extent in cached) <= used + window
    assert sum(extent.size for extent in cached) == sum(sizes)
    assert max(extent.size for extent in cached) == piece


def test_a_rank_reads_ahead_only_the_rows_that_it_has_a_part_in(tiny, cached):
    source, needed = open_source(tiny("llama"), shard := Shard(1, 2)), 0
    for name, spec in source.specs.items():
        needed += 4 * len(read(source, name, shard)) * torch.Size(spec.shape[1:]).numel()
    assert sum(extent.size for extent in cached) == needed


def test_no_page_stays_mapped_and_nothing_outlives_the_source(tiny, tmp_path):
    folder, process = shutil.copytree(tiny("llama"), tmp_path / "model"), psutil.Process()
    earlier, source = set(threading.enumerate()), open_source(folder)
    for name in source.specs:
        read(source, name)
    assert not [each for each in process.memory_maps() if str(folder) in each.path]

    threads = set(threading.enumerate()) - earlier
    del source
    for thread in threads:
        thread.join(30)
    assert threads and not any(thread.is_alive() for thread in threads)
    assert not [each for each in process.open_files() if str(folder) in each.path]


def test_a_file_that_is_cut_off_while_loading_is_named(tiny, tmp_path):
    source = open_source(folder := shutil.copytree(tiny("llama"), tmp_path / "model"))
    file = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]["lm_head.weight"]
    os.truncate(folder / file, 100)
    with pytest.raises(OctavoError, match=f"{file} is cut off"):
        read(source, "lm_head.weight")
