"""Text to token ids and back."""

import codecs
import functools
import re
from collections.abc import Iterable, Sequence

from tokenizers import decoders
from transformers import PreTrainedTokenizerFast

from ..configs.checkpoint import Checkpoint
from ..configs.errors import OctavoError, RequestError
from ..configs.vocabulary import BYTE_OF, SYNTHETIC_TEMPLATE, synthetic_tokenizer

BYTES_A_TOKEN = 6  # more than most text takes
MAX_WASTED_TOKENS = 1 << 19  # what `exceeds` may leave uncounted. A token takes 300 bytes while it is made.
SLICE_CHARACTERS = 1 << 15
TOKENS_A_CUT = 64  # more than a cut through a word or a marker adds


def utf8_decoder() -> codecs.IncrementalDecoder:
    """Holds bytes back until their character is whole."""
    return codecs.getincrementaldecoder("utf-8")("replace")


class Tokenizer:
    """`synthetic` lets a checkpoint with no tokenizer have the stand-in one."""

    def __init__(self, checkpoint: Checkpoint, synthetic: bool = False) -> None:
        config = checkpoint.read_json("config.json")
        size = config["vocab_size"] if isinstance(config.get("vocab_size"), int) else 0  # the engine checks it
        self.pretrained = _load(checkpoint, size if synthetic else None)
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()  # tokenizer.json may ask for both
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added = {token.content: id for id, token in added.items()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self._byte_level = isinstance(self._backend.decoder, decoders.ByteLevel)
        self._bos = self.added.get(str(self.pretrained.bos_token))
        # DeepSeek asks for BOS only here, where transformers no longer looks.
        self._add_bos = bool(checkpoint.read_json("tokenizer_config.json").get("add_bos_token"))
        ends = [file.get("eos_token_id") for file in (config, checkpoint.read_json("generation_config.json"))]
        ends = [end if isinstance(end, list) else [end] for end in (*ends, self.pretrained.eos_token_id)]
        self.eos_ids = frozenset(id for end in ends for id in end if isinstance(id, int))
        self.piece = functools.cache(self._piece)
        self.label = functools.cache(self._label)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:  # of the encoders, only the batch ones drop the GIL
            ids = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        except TypeError:
            raise RequestError("The prompt is not valid Unicode: it has half of a surrogate pair.") from None
        if add_special_tokens and self._bos is not None:
            if ids[:2] == [self._bos] * 2 and not text.startswith(str(self.pretrained.bos_token) * 2):
                del ids[0]
            elif self._add_bos and ids[:1] != [self._bos]:
                ids.insert(0, self._bos)
        return ids

    def exceeds(self, text: str, limit: int) -> bool:
        """True only if the text has more than `limit` tokens; if False, it has few enough to encode at once.
        Slices are counted, in little memory, for as long as the rest could hold too many at one token a byte."""
        affordable = limit + min(BYTES_A_TOKEN * limit, MAX_WASTED_TOKENS)
        counted, uncounted_bytes = 0, len(text.encode(errors="replace"))
        for cuts, start in enumerate(range(0, len(text), SLICE_CHARACTERS), 1):
            if counted + uncounted_bytes <= affordable:
                break
            part = text[start : start + SLICE_CHARACTERS]
            counted += len(self.encode(part, False))
            uncounted_bytes -= len(part.encode())
            if counted > limit + TOKENS_A_CUT * cuts:
                return True
        return False

    def text_bytes(self, ids: Iterable[int]) -> int:
        return sum(map(len, map(self.piece, ids)))

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode_batch([ids], skip_special_tokens=False)[0]

    def _piece(self, id: int) -> bytes:
        """A token's bytes in the middle of a text. Empty for an embedding row that has no token."""
        token = self._backend.id_to_token(id) or ""
        if not token or token in self.added:
            return token.encode()
        if self._byte_level and set(token) <= BYTE_OF.keys():
            return bytes(BYTE_OF[character] for character in token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1])
        # SentencePiece drops the space of a text's first token, so decode the token after itself.
        return self.decode([id, id])[len(self.decode([id])) :].encode()

    def _label(self, id: int) -> str:
        """A token's name in logprobs."""
        try:
            return self.piece(id).decode() or f"token_id:{id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.piece(id))


def _load(checkpoint: Checkpoint, synthetic_size: int | None) -> PreTrainedTokenizerFast:
    if (checkpoint.folder / "tokenizer.json").is_file():
        try:
            return PreTrainedTokenizerFast.from_pretrained(checkpoint.folder, local_files_only=True)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise OctavoError(f"Cannot read the tokenizer of {checkpoint.name}: {error}") from None
    if synthetic_size is None:
        raise OctavoError(f"{checkpoint.name} has no tokenizer.json. Saving it with transformers writes one.")
    return PreTrainedTokenizerFast(
        tokenizer_object=synthetic_tokenizer(synthetic_size), chat_template=SYNTHETIC_TEMPLATE
    )
