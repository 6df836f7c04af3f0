"""Octavo's one logger."""

import logging

log = logging.getLogger("octavo")


def show_log(level: int) -> None:
    """For Octavo's own processes. A program that imports it keeps its own logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(level)
