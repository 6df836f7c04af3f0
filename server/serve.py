"""`octavo serve`: takes the port and starts the engine before the slow imports, so that all overlap."""

import contextlib
import os
import signal
import socket
import sys

from ..configs.errors import OctavoError
from ..configs.server import ServerSettings
from ..engine.process import EngineProcess

SILENT_CLIENT_SECONDS = 120


def serve(settings: ServerSettings) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0":  # under torchrun, rank 0 serves
        from ..engine.parallel import follow

        follow(settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until the server runs, there is nothing to drain
    with _listen(settings.host, settings.port) as listener, contextlib.closing(EngineProcess(settings)) as engine:
        hide_torch()
        from .lifecycle import run

        run(settings, listener, engine)


def hide_torch() -> None:
    """Older transformers import torch for a tokenizer if they can find it, and remark on it if not.
    Not for `LLM`, whose caller may want torch."""
    sys.modules.setdefault("torch", None)  # pyright: ignore[reportArgumentType]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def _listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise OctavoError(f"Cannot listen on {host}, port {port}: {reason}.") from None
    if sys.platform == "linux":  # connections inherit it: the kernel drops a client that stops reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENT_CLIENT_SECONDS * 1000)
    return listener
