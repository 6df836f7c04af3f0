"""Tokens to text, over sockets, with a scripted engine."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from octavo.configs.checkpoint import Checkpoint
from octavo.configs.errors import OctavoError
from octavo.server.markers import Markers, MarkerScanner
from octavo.server.params import model_defaults
from octavo.server.tokenizer import Tokenizer
from support.serving import SCRIPTED, Server, bare_checkpoint, script, sentencepiece_checkpoint
from tokenizers import processors

HELLO = [{"role": "user", "content": "hello"}]


def complete(client, say, prompt="p", per_step=1, extra=None, **options):
    """Checks that the stream adds up to the whole, and returns both."""
    request = {"model": "m", "prompt": prompt, "max_tokens": 200} | options
    request["extra_body"] = script(say, per_step=per_step) | (extra or {})
    whole = client.completions.create(**request).choices[0]
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [whole.finish_reason]
    for field, values in whole.logprobs or ():
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, field)] == values
    return whole, chunks


def test_a_character_of_several_tokens_waits_until_it_is_whole(client):
    whole, chunks = complete(client, "a😀b", logprobs=2)
    assert whole.text == "a😀b"
    assert not any("\ufffd" in chunk.text for chunk in chunks)
    assert whole.logprobs.tokens[:6] == ["a", r"bytes:\xf0", r"bytes:\x9f", r"bytes:\x98", r"bytes:\x80", "b"]
    assert whole.logprobs.text_offset == [0, 1, 1, 1, 1, 2, 3]
    assert whole.logprobs.top_logprobs[0] == {r"bytes:\xf0": -0.5, r"bytes:\xf1": -9999, "a": -97}

    chunks = client.chat.completions.create(
        model="m", messages=HELLO, logprobs=True, top_logprobs=1, stream=True, extra_body=script("😀", pause=0.01)
    )
    entries = [entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content]
    assert bytes(entry.bytes[0] for entry in entries[:4]).decode() == "😀"
    assert [len(entry.top_logprobs) for entry in entries] == [1] * 5


def test_an_id_prompt_that_ends_inside_a_character(client):
    prompt, rest = list("secret 😀".encode()[:-2]), [*"😀".encode()[2:], ord("!")]
    assert complete(client, rest, prompt)[0].text == "😀!"
    assert complete(client, rest, prompt, echo=True)[0].text == "secret 😀!"


def test_output_that_ends_inside_a_character(client):
    whole, _ = complete(client, "a😀", max_tokens=3)
    assert (whole.text, whole.finish_reason) == ("a\ufffd", "length")


@pytest.mark.parametrize("per_step", [1, 3, 100])
@pytest.mark.parametrize(
    ("say", "stop", "extra", "text"),
    [
        ("goEND.x", ["END."], {}, "go"),
        ("goEND", ["END."], {}, "goEND"),
        ("EENEND.", "END.", {}, "EEN"),
        ("ab", [], {}, "ab"),
        ("ab", [""], {}, "ab"),
        ("one two", ["1", "2", "3", "4", "5", "tw"], {}, "one "),
        ("goEND.x", ["END."], {"include_stop_str_in_output": True}, "goEND."),
        ("a.b.c.d", ["."], {"min_tokens": 4}, "a.b.c"),
        ("ab!", [], {"stop_token_ids": [ord("!")], "max_tokens": 3}, "ab"),
    ],
)
def test_stops(client, say, stop, extra, text, per_step):
    whole, _ = complete(client, say, per_step=per_step, stop=stop, extra=extra, logprobs=0)
    assert (whole.text, whole.finish_reason) == (text, "stop")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3), st.text("abc", max_size=12))
def test_the_scanner_agrees_with_searching_every_prefix(markers, text):
    scanner, sent = MarkerScanner(Markers(markers)), ""
    for end, character in enumerate(text, 1):
        safe, found, _ = scanner.feed(character)
        sent += safe
        starts = [text.find(marker, 0, end) for marker in markers if marker in text[:end]]
        assert bool(found) == bool(starts)
        if found:
            assert sent == text[: min(starts)]
            return
        assert sent + scanner.held == text[:end]
        assert not scanner.held or any(marker.startswith(scanner.held) for marker in markers)


def test_echo_scores_the_prompt_for_every_choice(client):
    request = {"model": "m", "prompt": ["ab", [99]], "echo": True, "logprobs": 0, "n": 2, "extra_body": script("x")}
    reply = client.completions.create(**request, max_tokens=1)
    assert [(choice.index, choice.text) for choice in reply.choices] == [(0, "abx"), (1, "abx"), (2, "cx"), (3, "cx")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4)
    for choice in reply.choices[:2]:
        assert choice.logprobs.token_logprobs == [None, -98, -120]
        assert choice.logprobs.top_logprobs == [None, {"b": -98}, {"x": -120}]
        assert choice.logprobs.text_offset == [0, 1, 2]
    whole, _ = complete(client, "x", "ab", echo=True, logprobs=0, max_tokens=0)
    assert (whole.text, whole.finish_reason, whole.logprobs.tokens) == ("ab", "length", ["a", "b"])


def test_a_long_echo(client):
    whole, _ = complete(client, "x", "ab" * 500, echo=True, logprobs=0)
    assert whole.logprobs.token_logprobs == [None, *[-98, -97] * 499, -98, -120, -300]


def test_an_end_token_is_still_scored(client):
    whole, _ = complete(client, "", "ab", echo=True, logprobs=1, max_tokens=1)
    assert (whole.text, whole.logprobs.token_logprobs) == ("ab", [None, -98, -300])


def test_the_synthetic_tokenizer_reads_back_what_it_wrote(server):
    ids = [97, 319, 49, 256, 91]
    text = server.fetch("/detokenize", {"tokens": ids}).json["prompt"]
    assert text == "a[319]1[256]["
    assert server.fetch("/tokenize", {"prompt": text}).json == {"count": 5, "max_model_len": 4096, "tokens": ids}
    assert bytes(server.fetch("/tokenize", {"messages": HELLO}).json["tokens"]) == b"user:hello\nassistant:"


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer = sentencepiece_checkpoint(folder, "{{ bos_token }}{{ messages[0].content }}")
    with Server(folder, command=SCRIPTED) as server:
        yield server, tokenizer.token_to_id


def test_a_sentencepiece_completion_keeps_its_first_space(pieces):
    server, id_of = pieces
    say = [id_of("▁three"), id_of("<0xC3>"), id_of("<0xA9>")]
    assert complete(server.client(), say, "one two")[0].text == " threeé"
    whole, _ = complete(server.client(), say, "one two", echo=True, logprobs=0)
    assert whole.text == "one two threeé"
    assert whole.logprobs.tokens[:4] == ["<s>", " one", " two", " three"]
    assert whole.logprobs.text_offset[:5] == [0, 0, 3, 7, 13]


def test_there_is_one_bos_and_no_truncation(pieces):
    server, _ = pieces

    def prompt_ids(path, **body):
        return server.fetch(path, body | {"max_tokens": 1, "return_token_ids": True}).json["choices"][0][
            "prompt_token_ids"
        ]

    assert prompt_ids("/v1/completions", prompt="one").count(1) == 1
    assert prompt_ids("/v1/completions", prompt="<s>one").count(1) == 1
    assert prompt_ids("/v1/chat/completions", messages=HELLO).count(1) == 1
    assert prompt_ids("/v1/completions", prompt=[1, 1, 5]) == [1, 1, 5]
    assert prompt_ids("/v1/completions", prompt=[5]) == [5]
    assert len(prompt_ids("/v1/completions", prompt="one" + " one" * 29)) == 31


def test_rows_without_a_token_and_special_tokens_add_no_text(pieces):
    server, id_of = pieces
    whole, _ = complete(server.client(), [319, 1, id_of("▁one")], logprobs=0)
    assert (whole.text, whole.logprobs.tokens[:2]) == (" one", ["token_id:319", "<s>"])
    assert complete(server.client(), [1], extra={"skip_special_tokens": False})[0].text == "<s>"
    assert server.fetch("/detokenize", {"tokens": [319]}).json == {"prompt": ""}


def test_end_tokens_and_bos_come_from_every_file(tmp_path):
    tokenizer = sentencepiece_checkpoint(tmp_path, None)
    tokenizer.post_processor = processors.ByteLevel()  # DeepSeek's, which adds no BOS
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"eos_token_id": 7}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [8, 9]}')
    config = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "</s>", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    loaded = Tokenizer(Checkpoint.find(str(tmp_path)))
    assert loaded.eos_ids == {2, 7, 8, 9}
    assert loaded.encode("one") == [1, tokenizer.token_to_id("▁one")]
    assert [loaded.encode("<s>one").count(1), loaded.encode("one", False).count(1)] == [1, 0]


def test_do_sample_false_is_greedy_unless_the_request_has_a_temperature(tmp_path):
    def default(**config):
        (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.6} | config))
        return model_defaults(Checkpoint("m", tmp_path))["temperature"]

    with pytest.raises(OctavoError, match="do_sample"):
        default(do_sample="false")
    assert [default(), *(default(do_sample=value) for value in (True, None, False))] == [0.6, 0.6, 0.6, 0]
    with Server(bare_checkpoint(tmp_path), "--load-format", "dummy", command=SCRIPTED) as server:
        for asked, used in (({}, "0.0"), ({"temperature": 0.7}, "0.7")):
            body = {"prompt": "a"} | asked | script("", report="temperature")
            assert server.fetch("/v1/completions", body).json["choices"][0]["text"] == used


def test_the_real_tokenizer_agrees_with_transformers(smol):
    from transformers import AutoTokenizer

    ours, theirs = Tokenizer(Checkpoint.find(smol)), AutoTokenizer.from_pretrained(smol)
    text = "  Naïve 😀 日本語\t<|im_end|>\n1234 don't\u2028"
    ids = ours.encode(text)
    assert ids == theirs.encode(text)
    assert b"".join(map(ours.piece, ids)).decode() == text
    for id in range(0, 49152, 7):
        assert ours.piece(id).decode(errors="replace") == theirs.decode([id])
