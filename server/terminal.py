"""What `octavo generate` and `octavo chat` share."""

import re
import sys
from io import TextIOWrapper
from typing import Annotated, cast

from typer import Option

Temperature = Annotated[float | None, Option(min=0, max=2, help="0 is greedy. By default, the model's.")]


def server_root(url: str) -> str:
    """From an address as people paste it: with no scheme, or with /v1 or a route at its end."""
    url = url if "://" in url else f"http://{url}"
    return re.sub(r"(/v1(/chat/completions|/completions|/models)?)?/*$", "", url, count=1)


def read_input_as_text() -> None:
    """Then a file saved with a BOM or CRLF gives the same prompt as a plain one."""
    cast(TextIOWrapper, sys.stdin).reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)


def show(aside: str, text: str) -> None:
    """A model's text stays text: a terminal gets none of its control characters."""
    for stream, part in ((sys.stderr, aside), (sys.stdout, text)):
        stream.write(re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", part) if stream.isatty() else part)
        stream.flush()
