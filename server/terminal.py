"""What `octavo generate` and `octavo chat` share."""

import re
import sys
from typing import Annotated

from typer import Option

MaxTokens = Annotated[int | None, Option(min=1, help="The most tokens to generate.")]
Temperature = Annotated[float | None, Option(min=0, max=2, help="0 is greedy. By default, the model's.")]


def show(aside: str, text: str) -> None:
    """A model's text stays text: a terminal gets none of its control characters."""
    for stream, part in ((sys.stderr, aside), (sys.stdout, text)):
        stream.write(re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", part) if stream.isatty() else part)
        stream.flush()
