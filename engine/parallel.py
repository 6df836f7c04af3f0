"""Tensor parallelism. Rank 0 schedules, and the others repeat each call that it makes to its worker."""

import gc
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ..configs.blueprint import Blueprint
from ..configs.errors import OctavoError
from ..configs.log import log
from ..configs.settings import EngineSettings
from .calls import CallCodec
from .device import explaining_out_of_memory
from .pipes import on_parent_death
from .ranks import NOTICE_SECONDS, Ranks
from .worker import Worker

# All that a rank does at another's word.
CALLS = CallCodec([Worker.forward, Worker.sample, Worker.start_transfers, Worker.poll_transfers, Worker.close])


def follow(settings: EngineSettings, rank: int = 0, meeting_fd: int | None = None) -> NoReturn:
    """The life of every rank but the first. Under torchrun, the rank comes from the environment."""
    blueprint = Blueprint.find(settings)  # before the ranks meet: if rank 0 refuses it too, this one would wait
    ranks = Ranks(settings, rank, meeting_fd)
    try:
        with torch.inference_mode(), ranks.collectives(), explaining_out_of_memory():
            worker = Worker(blueprint, ranks.device, ranks.shard, ranks.least)
            gc.freeze()  # a full collection in any rank would pause them all
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)  # rank 0 needs this one while its requests drain
            method = None
            while method != "close":
                method, arguments = _next_call(ranks)
                getattr(worker, method)(*arguments)
    except OctavoError as error:
        if meeting_fd is not None:
            time.sleep(NOTICE_SECONDS)  # rank 0 has probably met the same error, and will end this process
        log.error("Rank %d: %s", ranks.shard.rank, error)
        os._exit(1)
    except Exception:
        log.exception("Rank %d failed.", ranks.shard.rank)
        os._exit(1)  # an orderly exit would wait for the others, or abort
    ranks.close()
    sys.exit(0)


def _next_call(ranks: Ranks) -> tuple[str, tuple[Any, ...]]:
    try:
        return CALLS.decode(ranks.receive())
    except ValueError:  # its words may quote a prompt's tokens
        raise OctavoError("A message is not one of rank 0's calls. Every machine needs the same Octavo.") from None


def _on_every_rank(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: "Leader", *arguments: object) -> Any:
        with self.ranks.collectives():
            self.ranks.send(CALLS.encode(method.__name__, arguments))
            return method(self, *arguments)

    return call


class Leader(Worker):
    """Rank 0's worker."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.ranks = ranks = Ranks(blueprint.settings)
        try:
            with ranks.collectives():
                super().__init__(blueprint, ranks.device, ranks.shard, ranks.least)
        except BaseException:
            ranks.give_up()
            raise

    forward = _on_every_rank(Worker.forward)
    sample = _on_every_rank(Worker.sample)
    start_transfers = _on_every_rank(Worker.start_transfers)
    poll_transfers = _on_every_rank(Worker.poll_transfers)

    def close(self) -> None:
        _on_every_rank(Worker.close)(self)
        self.ranks.close()


if __name__ == "__main__":
    place = pickle.load(sys.stdin.buffer)
    on_parent_death(lambda: os._exit(1))  # even before the ranks have met
    follow(*place)
