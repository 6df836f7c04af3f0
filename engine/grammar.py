"""Constrained output: llguidance says which tokens a sequence may take next."""

import functools
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from ..configs.checkpoint import Checkpoint
from ..configs.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

END = "<|end of grammar|>"


class Matcher:
    """One sequence's place in its grammar. Its own stop ids end it, once the grammar is satisfied."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int, end: int, stop_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._words = -(-vocab_size // 32)
        self._stop_ids = frozenset(stop_ids)
        bits = np.zeros((2, self._words * 32), np.bool_)
        bits[0, list(stop_ids)] = bits[1, : min(vocab_size, end)] = True
        self._stops, self._tokens = np.packbits(bits, axis=1, bitorder="little").view(np.int32)

    def advance(self, token: int) -> None:
        if token not in self._stop_ids:
            self._matcher.consume_token(token)
            _check(self._matcher)

    def allowed(self, drafts: Sequence[int] = ()) -> np.ndarray:
        """Bitmasks [1 + drafts, ceil(vocabulary / 32)]: for the next token, then after each draft."""
        masks = np.empty((1 + len(drafts), self._words), np.int32)
        masks[:] = self._mask()
        taken = 0
        for token in drafts:
            if token in self._stop_ids or not masks[taken, token // 32] >> (token % 32) & 1:
                break
            self._matcher.consume_token(token)
            taken += 1
            masks[taken] = self._mask()
        if taken:
            self._matcher.rollback(taken)
        return masks

    def _mask(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._words) & self._tokens
        _check(self._matcher)
        mask = mask | self._stops if self._matcher.is_accepting() else mask & ~self._stops
        if not mask.any():
            raise RequestError("The constraint allows no token here but a stop token.", "response_format")
        return mask


class Grammars:
    """Compiles grammars in threads of its own; llguidance drops the GIL meanwhile."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(8, "grammar")
        self._loading = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        # Futures are cached, so the choices of a request wait for one compilation and take one thread.
        self._compiled = functools.lru_cache(32)(functools.partial(self._threads.submit, self._compile))

    def compile(self, grammar: str, stop_ids: Sequence[int]) -> Future[Matcher]:
        result: Future[Matcher] = Future()

        def copy(compiled: "Future[LLMatcher]") -> None:
            try:
                matcher = compiled.result().deep_copy()
                assert self._tokenizer
                result.set_result(Matcher(matcher, self._vocab_size, self._tokenizer.eos_token, stop_ids))
            except Exception as error:
                result.set_exception(error)

        self._compiled(grammar).add_done_callback(copy)
        return result

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        with self._loading:
            self._tokenizer = self._tokenizer or self._load_tokenizer()
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first mask is the dearest
        _check(matcher)
        return matcher

    def _load_tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer
        from tokenizers import Tokenizer

        from ..configs.vocabulary import synthetic_tokenizer

        path = self._checkpoint.folder / "tokenizer.json"
        tokenizer = Tokenizer.from_file(str(path)) if path.is_file() else synthetic_tokenizer(self._vocab_size)
        # Stop ids differ by request, so llguidance gets an end token of its own, which is never allowed.
        tokenizer.add_special_tokens([END])
        end = tokenizer.token_to_id(END)
        assert end is not None
        return LLTokenizer(tokenizer.to_str(), n_vocab=max(self._vocab_size, end + 1), eos_token=end)


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        # Positions and indented quotations refer to a grammar that the caller never saw.
        first, *others = matcher.get_error().strip().splitlines()
        causes = [line.removeprefix("error:") for line in others if line.startswith("error:")]
        reason = re.sub(r"^at \d+\(\d+\): ", "", first)[:300] + "".join(causes[-1:])[:200]
        raise RequestError(f"The output constraint cannot be used: {reason}", "response_format")
