"""The stand-in tokenizer for dummy weights. Both processes build it: one for text, one for grammars."""

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
# The character that byte-level vocabularies write for each byte.
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_OTHERS)}

SYNTHETIC_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def synthetic_tokenizer(vocab_size: int) -> Tokenizer:
    """An id below 256 is that byte, and id 300 is the text `[300]`. So text costs one token a byte,
    and a reply that is sent back becomes the ids that it came from."""
    vocabulary = BYTE_OF | {f"[{token}]": token for token in range(256, vocab_size)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\[[0-9]+\]"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
