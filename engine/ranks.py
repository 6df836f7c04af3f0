"""Tensor parallelism. Rank 0 schedules, and the others repeat each call that it makes to its worker."""

import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from datetime import timedelta
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist

from ..configs.errors import OctavoError
from ..configs.settings import EngineSettings
from ..configs.tensors import Shard
from .device import open_device
from .worker import Worker

log = logging.getLogger("octavo")

FOREVER = timedelta(days=3650)  # ranks wait for requests, and for each other's downloads
FRAME_BYTES = 1 << 13  # most steps fit, and then take one broadcast
HEADER = 8
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Ranks:
    """This process's place among the ranks. When one dies, all exit: half a model cannot serve."""

    def __init__(self, settings: EngineSettings, rank: int = 0, meeting_file: str | None = None) -> None:
        size = local_size = settings.tensor_parallel_size
        local_rank, self._children, self._closing = rank, [], False
        if under_torchrun := dist.is_torchelastic_launched():
            rank, local_rank, local_size, world = (
                int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")
            )
            if world != size:
                raise OctavoError(f"torchrun started {world} ranks, and --tensor-parallel-size is {size}.")
        self.shard, self.device = Shard(rank, size), open_device(settings.device, local_rank)
        on_gpu = self.device.torch_device.type == "cuda"
        if on_gpu and local_size > (gpus := torch.cuda.device_count()):
            raise OctavoError(
                f"--tensor-parallel-size needs {local_size} GPUs on this machine, which has {gpus}."
            )
        if not under_torchrun:
            os.environ.update(LOOPBACK)
            torch.set_num_threads(max(1, torch.get_num_threads() // size))
            meeting_file = meeting_file or self._start_others(settings)

        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            init_method=f"file://{meeting_file}" if meeting_file else "env://",
            rank=rank,
            world_size=size,
            device_id=self.device.torch_device if on_gpu else None,
        )
        self._control, self._lifeline = (
            cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=FOREVER)) for _ in range(2)
        )
        dist.barrier(self._control)
        if self._children and meeting_file:
            shutil.rmtree(os.path.dirname(meeting_file), ignore_errors=True)
        self._watcher = threading.Thread(target=self._watch_neighbour, daemon=True)
        self._watcher.start()

    def least(self, numbers: list[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._control)
        return tensor.tolist()

    def send(self, message: object) -> None:
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = bytearray(len(payload).to_bytes(HEADER) + payload).ljust(FRAME_BYTES)
        self._broadcast(data[:FRAME_BYTES])
        self._broadcast(data[FRAME_BYTES:])

    def receive(self) -> Any:
        first = self._broadcast(bytearray(FRAME_BYTES))
        rest = self._broadcast(bytearray(max(0, HEADER + int.from_bytes(first[:HEADER]) - FRAME_BYTES)))
        return pickle.loads(first[HEADER:] + rest)

    def close(self) -> None:
        """Every rank calls it."""
        self._closing = True
        dist.send(torch.zeros(1), (self.shard.rank - 1) % self.shard.ranks, self._lifeline)
        self._watcher.join()
        dist.barrier(self._control)
        dist.destroy_process_group()
        for child in self._children:
            child.wait()

    def _broadcast(self, data: bytearray) -> bytearray:
        if data:
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._control)
        return data

    def _start_others(self, settings: EngineSettings) -> str:
        meeting_file = os.path.join(tempfile.mkdtemp(prefix="octavo-"), "ranks")  # so that no port is needed
        for rank in range(1, settings.tensor_parallel_size):
            child = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=2)
            assert child.stdin is not None
            with child.stdin:
                pickle.dump((settings, rank, meeting_file), child.stdin)
            self._children.append(child)
            # It may die before the ranks have met.
            threading.Thread(
                target=lambda c=child, r=rank: c.wait() and self._abandon(r), daemon=True
            ).start()
        return meeting_file

    def _watch_neighbour(self) -> None:
        """A collective on a GPU would wait for a dead rank for ever, but this wait ends with its connection."""
        neighbour = (self.shard.rank + 1) % self.shard.ranks
        try:
            dist.recv(torch.zeros(1), neighbour, self._lifeline)
        except RuntimeError:
            self._abandon(neighbour)

    def _abandon(self, rank: int) -> None:
        if not self._closing:
            log.error("Rank %d has gone, so rank %d stops.", rank, self.shard.rank)
            os._exit(1)


def follow(settings: EngineSettings, rank: int = 0, meeting_file: str | None = None) -> NoReturn:
    """The life of every rank but the first. Under torchrun, the rank comes from the environment."""
    ranks = Ranks(settings, rank, meeting_file)
    try:
        with torch.inference_mode():
            worker = Worker(settings, ranks.device, ranks.shard, ranks.least)
            method = None
            while method != "close":
                method, arguments = ranks.receive()
                getattr(worker, method)(*arguments)
    except OctavoError as error:
        time.sleep(3)  # rank 0 has probably met the same error, and reports it better
        log.error("Rank %d: %s", ranks.shard.rank, error)
        os._exit(1)
    ranks.close()
    sys.exit(0)


class Leader(Worker):
    """Rank 0's worker."""

    def __init__(self, settings: EngineSettings) -> None:
        self._ranks = ranks = Ranks(settings)
        super().__init__(settings, ranks.device, ranks.shard, ranks.least)

    def announce(self, method: str, *arguments: object) -> None:
        self._ranks.send((method, arguments))

    def close(self) -> None:
        super().close()
        self._ranks.close()


if __name__ == "__main__":
    follow(*pickle.load(sys.stdin.buffer))
