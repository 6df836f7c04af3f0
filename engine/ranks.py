"""The processes of tensor parallelism: how they start, meet, talk and end."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from ..configs.errors import OctavoError
from ..configs.log import log
from ..configs.settings import EngineSettings
from ..configs.tensors import Shard
from .calls import call_bytes
from .device import open_device

FOREVER = timedelta(days=3650)  # ranks wait for requests, and for each other's downloads
FRAME_BYTES = 1 << 13  # most steps fit, and then take one broadcast
NOTICE_SECONDS = 3  # for another rank's failure to become known
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Ranks:
    """This process's place among the ranks. When one dies, all exit: half a model cannot serve.

    Their sockets carry only tensors. torch's collectives for objects must not be used, since they unpickle.
    """

    def __init__(self, settings: EngineSettings, rank: int = 0, meeting_fd: int | None = None) -> None:
        size = local_size = settings.tensor_parallel_size
        local_rank, self._closing, self._abandoning = rank, False, threading.Lock()
        self._children: list[subprocess.Popen[bytes]] = []
        if under_torchrun := dist.is_torchelastic_launched():
            rank, local_rank, local_size, world = (
                int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE")
            )
            if world != size:
                raise OctavoError(f"torchrun started {world} ranks, and --tensor-parallel-size is {size}.")
        self.shard, self.device = Shard(rank, size), open_device(settings.device, local_rank)
        on_gpu = self.device.torch_device.type == "cuda"
        if on_gpu and local_size > (gpus := torch.cuda.device_count()):
            raise OctavoError(f"--tensor-parallel-size needs {local_size} GPUs on this machine, which has {gpus}.")
        if not under_torchrun:
            os.environ.update(LOOPBACK)
            if not on_gpu:
                from ..kernels.cpu.launch import allowed_threads  # loads Numba

                torch.set_num_threads(max(1, allowed_threads() // size))
            if meeting_fd is None:
                meeting_fd = self._start_others(settings)

        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            init_method="env://" if under_torchrun else f"file:///dev/fd/{meeting_fd}",
            rank=rank,
            world_size=size,
            device_id=self.device.torch_device if on_gpu else None,
        )
        self._control, self._lifeline = (
            cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=FOREVER)) for _ in range(2)
        )
        dist.barrier(self._control)
        self._watcher = threading.Thread(target=self._watch_neighbour, daemon=True)
        self._watcher.start()

    def least(self, numbers: list[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self._control)
        return tensor.tolist()

    def send(self, call: bytearray) -> None:
        self._broadcast(memoryview(call[:FRAME_BYTES].ljust(FRAME_BYTES)))
        self._broadcast(memoryview(call)[FRAME_BYTES:])

    def receive(self) -> bytearray:
        """What rank 0 sent, and perhaps padding."""
        call = bytearray(FRAME_BYTES)
        self._broadcast(memoryview(call))
        if (size := call_bytes(call)) > FRAME_BYTES:
            call = call.ljust(size)
            self._broadcast(memoryview(call)[FRAME_BYTES:])
        return call

    @contextlib.contextmanager
    def collectives(self) -> Iterator[None]:
        """One fails when a rank has died. The watcher then says so in a line, in place of a traceback."""
        try:
            yield
        except RuntimeError:
            self._watcher.join(NOTICE_SECONDS)
            raise

    def close(self) -> None:
        """Every rank calls it."""
        self._closing = True
        dist.send(torch.zeros(1), (self.shard.rank - 1) % self.shard.ranks, self._lifeline)
        self._watcher.join()
        dist.barrier(self._control)
        dist.destroy_process_group()
        for child in self._children:
            child.wait()
            child.communicate()

    def give_up(self) -> None:
        """Ends the ranks that this one started, wherever they are, and leaves this process alive."""
        self._closing = True
        for child in self._children:
            child.kill()
        for child in self._children:
            child.communicate()
        if self._children and dist.get_backend() == "gloo":  # NCCL might wait for the dead
            self._watcher.join()
            dist.destroy_process_group()

    def _broadcast(self, data: memoryview) -> None:
        if data:
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._control)

    def _start_others(self, settings: EngineSettings) -> int:
        """They meet in a file with no name, which needs no port and cannot be left behind."""
        self._meeting = tempfile.TemporaryFile()  # noqa: SIM115
        meeting_fd = self._meeting.fileno()
        command = [sys.executable, "-P", "-m", f"{__package__}.parallel"]
        for rank in range(1, settings.tensor_parallel_size):
            child = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=2, pass_fds=[meeting_fd])
            assert child.stdin is not None
            pickle.dump((settings, rank, meeting_fd), child.stdin)  # a private pipe
            self._children.append(child)
            threading.Thread(target=self._watch_child, args=(child, rank), daemon=True).start()
        return meeting_fd

    def _watch_child(self, child: subprocess.Popen[bytes], rank: int) -> None:
        """It may die before the ranks have met."""
        if child.wait():
            self._abandon(rank)

    def _watch_neighbour(self) -> None:
        """A collective on a GPU would wait for a dead rank for ever, but this wait ends with its connection."""
        neighbour = (self.shard.rank + 1) % self.shard.ranks
        try:
            dist.recv(torch.zeros(1), neighbour, self._lifeline)
        except RuntimeError:
            self._abandon(neighbour)

    def _abandon(self, rank: int) -> None:
        if not self._closing and self._abandoning.acquire():  # never released: one thread speaks
            log.error("Rank %d has gone, so rank %d stops.", rank, self.shard.rank)
            os._exit(1)
