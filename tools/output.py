"""How the tools show progress and results. With --json, standard output holds the JSON alone."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text


def progress_bar() -> Progress:
    # Redrawing takes CPU time from what is being measured, so it is rare.
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=(console := Console(stderr=True)),
        disable=not console.is_terminal,
        transient=True,
        refresh_per_second=1,
    )


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str | Text]], labels: int = 1) -> Table:
    """The first `labels` columns are words and the others figures."""
    result = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    for place, name in enumerate(header):
        result.add_column(name, justify="left" if place < labels else "right", overflow="fold")
    for row in rows:
        result.add_row(*row)
    return result


def show(report: dict[str, Any], as_json: bool, *parts: RenderableType) -> None:
    console = Console(stderr=as_json, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, str))
    if as_json:
        print(json.dumps(report, indent=2))
