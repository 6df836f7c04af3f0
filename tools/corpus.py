"""Natural text to measure with: the user's files, or the passages in texts/.

Those are in the public domain, and come from Project Gutenberg's editions with the paragraphs unwrapped:
- alice.txt: Lewis Carroll, Alice's Adventures in Wonderland (1865)
- electronic-texts.txt: James Daly (editor), Workshop on Electronic Texts (Library of Congress, 1992)
- opticks.txt: Isaac Newton, Opticks (fourth edition, 1730)
- tom-sawyer.txt: Mark Twain, The Adventures of Tom Sawyer (1876)
"""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from ..configs.errors import OctavoError

BUILT_IN = sorted((Path(__file__).parent / "texts").glob("*.txt"))
CHARACTERS_PER_TOKEN = 16  # more than prose averages, so reading this many gives the tokens asked for


def read_text(path: Path, characters: int = -1) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(characters)
    except OSError as error:
        raise OctavoError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise OctavoError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def passages(
    paths: Sequence[Path], encode: Callable[[str], list[int]], length: int, count: int, at_least: int = 1
) -> list[list[int]]:
    """Up to `count` passages of `length` tokens that do not overlap, taken from the files in turn."""
    by_file = []
    for path in paths or BUILT_IN:
        tokens = encode(read_text(path, count * length * CHARACTERS_PER_TOKEN))
        if len(tokens) < length:
            raise OctavoError(
                f"{path} is too short to judge by: it has {len(tokens):,} tokens and a passage takes "
                f"{length:,}. Give a longer --text or a smaller --length."
            )
        by_file.append([tokens[end - length : end] for end in range(length, len(tokens) + 1, length)])
    found = [passage for passage in chain(*zip_longest(*by_file)) if passage]
    if len(found) < at_least:
        raise OctavoError(
            f"The text is too short: this needs {at_least} passages of {length:,} tokens and it holds "
            f"{len(found)}. Give a longer --text or a smaller --length."
        )
    return found[:count]
