"""Natural text to measure with: the user's files, or the passages in texts/.

Those are in the public domain, and come from Project Gutenberg's editions with the paragraphs unwrapped:
- alice.txt: Lewis Carroll, Alice's Adventures in Wonderland (1865)
- electronic-texts.txt: James Daly (editor), Workshop on Electronic Texts (Library of Congress, 1992)
- opticks.txt: Isaac Newton, Opticks (fourth edition, 1730)
- tom-sawyer.txt: Mark Twain, The Adventures of Tom Sawyer (1876)
"""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from ..configs.checkpoint import Checkpoint
from ..configs.errors import OctavoError

BUILT_IN = sorted((Path(__file__).parent / "texts").glob("*.txt"))
HELD_OUT = 8  # the first passages, which `octavo quality` scores by default and nothing is fitted to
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


class Reader:
    """Cuts text files into passages of one checkpoint's tokens."""

    def __init__(self, checkpoint: Checkpoint, paths: Sequence[Path] = ()) -> None:
        from ..server.tokenizer import Tokenizer  # imports transformers, which `octavo plan` does without

        self.tokenizer, self.paths = Tokenizer(checkpoint), paths or BUILT_IN
        # What every prompt starts with: BOS, if the model has one.
        marked = self.tokenizer.encode("a")
        self.opening = marked[: marked.index(self.encode("a")[0])]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def tokens(self, most: int) -> Iterator[list[int]]:
        """Of each file."""
        return (self.encode(read_text(path, most * CHARACTERS_PER_TOKEN))[:most] for path in self.paths)

    def split(self, length: int, fitting: int) -> tuple[list[list[int]], list[list[int]]]:
        """Held-out passages, and at least two others to fit to. Of a short text a third is held out."""
        passages = self.passages(length, HELD_OUT + fitting, at_least=3)
        held = HELD_OUT if len(passages) == HELD_OUT + fitting else min(HELD_OUT, len(passages) // 3)
        return passages[:held], passages[held:][:fitting]

    def passages(self, length: int, count: int, at_least: int = 1) -> list[list[int]]:
        """Up to `count` that differ and do not overlap, taken from the files in turn."""
        step, by_file = length - len(self.opening), []
        for path, tokens in zip(self.paths, self.tokens(count * length), strict=True):
            if len(tokens) < step:
                raise OctavoError(
                    f"{path} is too short to judge by: it has {len(tokens):,} tokens and a passage takes "
                    f"{step:,}. Give a longer --text or a smaller --length."
                )
            by_file.append([tuple(tokens[end - step : end]) for end in range(step, len(tokens) + 1, step)])
        found = [self.opening + list(each) for each in dict.fromkeys(chain(*zip_longest(*by_file))) if each]
        if len(found) < at_least:
            raise OctavoError(
                f"The text is too short: this needs {at_least} passages of {length:,} tokens, and it holds "
                f"{len(found)}. Give a longer --text or a smaller --length."
            )
        return found[:count]
