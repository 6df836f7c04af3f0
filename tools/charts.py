"""Charts as SVG text."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from ..configs.errors import OctavoError

COLORS = ("#0b62d6", "#e08a1e", "#3a9a5b", "#8a63c7", "#c4475c", "#6b7785")


class Canvas:
    def __init__(self, width: int, title: str) -> None:
        self.width = width
        self.marks: list[str] = []
        self.text(20, 28, title, size=16, weight="bold")

    def text(
        self, x: float, y: float, text: str, anchor: str = "start", size: int = 13, weight: str = "normal"
    ) -> None:
        self.marks.append(
            f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size}" '
            f'font-weight="{weight}">{escape(text)}</text>'
        )

    def box(self, x: float, y: float, width: float, height: float, color: str, radius: float = 0) -> None:
        self.marks.append(
            f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" rx="{radius}" fill="{color}"/>'
        )

    def save(self, path: Path, height: float) -> None:
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{self.width}" height="{height:.0f}" '
            'font-family="sans-serif" fill="#1c2430"><rect width="100%" height="100%" fill="white"/>'
        )
        try:
            path.write_text("\n".join([head, *self.marks, "</svg>\n"]), encoding="utf-8")
        except OSError as error:
            raise OctavoError(f"Cannot write {path}: {error.strerror}.") from None


def bar_chart(path: Path, title: str, groups: Mapping[str, Mapping[str, float]]) -> None:
    """Each group has its own scale, and a bar for each series."""
    series = list(dict.fromkeys(name for bars in groups.values() for name in bars))
    left = 50 + 8 * max(map(len, groups)) + 8 * max(map(len, series))
    canvas, y = Canvas(left + 520, title), 50
    for group, bars in groups.items():
        canvas.text(20, y + 14, group, weight="bold")
        for name, value in bars.items():
            width = 440 * value / max(bars.values())
            canvas.text(left - 8, y + 14, name, "end")
            canvas.box(left, y, width, 18, COLORS[series.index(name) % len(COLORS)])
            canvas.text(left + width + 6, y + 14, f"{value:,.{int(value < 100)}f}")
            y += 22
        y += 14
    canvas.save(path, y)


def heat_map(path: Path, title: str, rows: Sequence[Sequence[float]], hues: Sequence[tuple[float, str, str]]) -> None:
    """A row for each layer and a column for each head. `hues` are (upper bound, colour, legend)."""
    canvas = Canvas(max(640, 110 + 30 * len(rows[0])), title)
    for place, (_, color, legend) in enumerate(hues):
        canvas.box(20 + 200 * place, 42, 14, 14, color)
        canvas.text(40 + 200 * place, 54, legend)
    canvas.text(20, 82, "head", size=11)
    for head in range(len(rows[0])):
        canvas.text(104 + 30 * head, 82, str(head), "middle", 11)
    for layer, row in enumerate(rows):
        y = 90 + 20 * layer
        canvas.text(20, y + 13, f"layer {layer}", size=11)
        for head, value in enumerate(row):
            canvas.box(90 + 30 * head, y, 29, 19, next(color for bound, color, _ in hues if value < bound))
            canvas.text(104 + 30 * head, y + 13, f"{value:.1f}", "middle", 10)
    canvas.save(path, 105 + 20 * len(rows))
