"""Tool calls and reasoning. Each format's sample follows the `chat_template` that its makers publish with the
model named beside it. The templates here are small ones of our own with the same demands."""

import contextlib
import functools
import json

import pytest
from octavo import SamplingParams
from octavo.configs.errors import OctavoError, RequestError
from octavo.configs.settings import EngineSettings
from octavo.server.prompts import Prompter
from octavo.server.protocol import Conversation
from octavo.server.reply import ReplyParser, ReplyShape
from octavo.server.template import ChatTemplate
from octavo.server.tool_calls import FORMATS
from support import matching
from support.serving import SCRIPTED, Server, bare_checkpoint, script, sentencepiece_checkpoint

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
QUESTION = [{"role": "user", "content": "Q"}]
ARGS = '{"city": "Zürich }] </tool_call> ```"}'
CALLS = [("weather", ARGS), ("now", "{}")]
DEEPSEEK = [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")]

SAMPLES = {
    # Qwen/Qwen2.5-7B-Instruct
    "hermes": '<tool_call>\n{"name": "weather", "arguments": ARGS}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    # meta-llama/Llama-3.1-8B-Instruct, whose template has one call a turn; the semicolon is our choice
    "llama3_json": '{"name": "weather", "parameters": ARGS}; {"name": "now", "parameters": {}}',
    # mistralai/Mistral-Nemo-Instruct-2407
    "mistral": '[TOOL_CALLS][{"name": "weather", "arguments": ARGS}, {"name": "now", "arguments": {}}]',
    # mistralai/Mistral-Small-3.2-24B-Instruct-2506, less the ids, which are the server's to give
    "mistral_v11": "[TOOL_CALLS]weather[ARGS]ARGS[TOOL_CALLS]now[ARGS]{}",
    # deepseek-ai/DeepSeek-R1-Distill-Llama-8B
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\nARGS\n```"
    "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    # deepseek-ai/DeepSeek-V3.1
    "deepseek_v31": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>ARGS<｜tool▁call▁end｜>"
    "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
}
SAMPLES = {
    name: text.replace("]ARGS", f"]{ARGS}") if "v11" in name else text.replace("ARGS", ARGS)
    for name, text in SAMPLES.items()
}
VARIANTS = [
    ("llama3_json", "<|python_tag|>" + SAMPLES["llama3_json"]),
    ("mistral", SAMPLES["mistral"].replace("[{", " [{").replace("{}}", '{}, "id": "abcdefghi"}')),
    ("mistral_v11", SAMPLES["mistral_v11"].replace("[ARGS]", "[CALL_ID]abcdefghi[ARGS]")),
    ("hermes", SAMPLES["hermes"].removesuffix("</tool_call>")),
]


def parse(text, name="hermes", thinking=False, parallel=True):
    """Checks that every way of cutting the text gives the same."""
    results = []
    for size in (len(text) or 1, 1, 2, 3, 7):
        parser = ReplyParser(ReplyShape(thinking, FORMATS[name], ["weather", "now"], parallel))
        parts = [parser.feed(text[start : start + size], False) for start in range(0, len(text), size)]
        reasoning, content, calls = zip(*parts, parser.feed("", True), strict=True)
        results.append(("".join(reasoning), "".join(content), [call for some in calls for call in some]))
    assert all(result == results[0] for result in results)
    return results[0]


@pytest.mark.parametrize(("name", "text"), [*SAMPLES.items(), *VARIANTS], ids=lambda value: value[:14])
def test_calls_are_read(name, text):
    assert parse(text, name) == ("", "", CALLS)
    assert parse(text, name, parallel=False) == ("", "", CALLS[:1])
    assert parse(f"<think>why</think>\n\n{text}", name, thinking=None) == ("why", "", CALLS)
    if name != "llama3_json":
        assert parse(f"Let me see.{text}", name) == ("", "Let me see.", CALLS)
    cut = text[: text.index("Zür")]
    assert parse(cut, name) == ("", cut, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "a < b <tool"),
        ("hermes", '<tool_call>{"name": 5}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", '  Use {"name": "now", "parameters": {}}'),
        ("llama3_json", " <|py"),
    ],
)
def test_what_is_no_call_is_content(name, text):
    assert parse(text, name) == ("", text, [])


def test_reasoning():
    assert parse("why</think>\n\nbecause\n", thinking=True) == ("why", "because\n", [])
    assert parse("why</thi", thinking=True) == ("why</thi", "", [])
    assert parse(" <thinker>", thinking=None) == ("", " <thinker>", [])
    assert parse("<think>a</think>b") == ("", "<think>a</think>b", [])


PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
MISTRAL = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% for call in m.tool_calls %}"
    "{{ raise_exception('Ids have nine characters.') if call.id | length != 9 }}"
    "[TOOL_CALLS]{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ raise_exception('No system turn here.') if m.role == 'system' }}"
    "<{{ m.role }}>{{ m.tool_call_id }}{{ m.content }}{% endfor %}"
)
LLAMA = (
    '{{ tools | tojson if tools }}{% for m in messages %}<|start_header_id|>{% if "tool_calls" in m %}'
    "{{ raise_exception('One call a turn.') if m.tool_calls | length != 1 }}"
    '"parameters": {{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{{ m.content }}{% endfor %}'
)
R1 = (
    "{% for m in messages %}{% if 'tool_calls' in m %}<｜tool▁calls▁begin｜>{% for call in m.tool_calls %}"
    "{{ '```json' + call.function.arguments }}{% endfor %}{% endif %}{{ m.content }}{% endfor %}<think>\n\n"
)


def prompter(folder, template, markers=(), tool_format=None):
    """With `markers` None, the tokens are bytes."""
    bare_checkpoint(folder) if markers is None else sentencepiece_checkpoint(folder, template, markers)
    made = Prompter(EngineSettings(model=str(folder), load_format="dummy"), tool_format=tool_format)
    made.max_model_len, made.vocab_size = 4096, 320
    return made


def replay(made, arguments='{"city": "Oslo"}'):
    calls = [{"id": f"call_{n}", "function": {"name": "weather", "arguments": arguments}} for n in range(2)]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"rain {n}"} for n in range(2)]
    messages = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    return made.render(Conversation(messages=messages, tools=TOOLS))


@pytest.mark.parametrize(
    ("template", "name"), [(PLAIN, "hermes"), (MISTRAL, "mistral"), (LLAMA, "llama3_json"), (R1, "deepseek_v3")]
)
def test_tools_and_replayed_calls_reach_the_prompt(tmp_path, template, name):
    made = prompter(tmp_path, template)
    assert made.template.format_name == name
    text = replay(made)
    assert [text.count(part) for part in ("Forecasts.", '{"city": "Oslo"}', "rain 0", "rain 1")] == [1, 2, 1, 1]
    assert replay(made, '{"city": "Os').count("Os") == 2
    assert made.tokenizer.encode(replay(made, r'{"city": "\ud83d"}'))  # half of a surrogate pair
    assert "Forecasts." not in made.render(Conversation(messages=QUESTION, tools=TOOLS, tool_choice="none"))
    if name == "mistral":
        ids = [part[:9] for part in text.split("[TOOL_CALLS]")[1:]]
        assert len(set(ids)) == 2 and all(f"<tool>{id}rain {n}" in text for n, id in enumerate(ids))


def test_template_errors_name_the_cause(tmp_path):
    with pytest.raises(RequestError, match="No system turn here"):
        prompter(tmp_path, MISTRAL).render(Conversation(messages=[{"role": "system", "content": "s"}]))
    with pytest.raises(RequestError, match="--chat-template"):
        prompter(tmp_path, None).render(Conversation(messages=QUESTION))
    private = Conversation(messages=[{"role": "user", "content": "PRIVATE"}], continue_final_message=True)
    with pytest.raises(RequestError, match="continue_final_message") as error:
        prompter(tmp_path, "{{ messages[0].content[:5] }}").render(private)
    assert "PRIVA" not in str(error.value)


@pytest.mark.parametrize("text", ["", "Hello\n"])
def test_a_template_file_that_ignores_the_messages_is_refused(tmp_path, text):
    (tmp_path / "t.jinja").write_text(text)
    with pytest.raises(OctavoError, match="leaves out the user's message"):
        ChatTemplate(prompter(tmp_path, PLAIN).tokenizer, str(tmp_path / "t.jinja"))


def test_a_stream_does_not_fall_silent_during_a_slow_call(server):
    call = FORMATS["hermes"].write([("now", "{}")])
    request = {"messages": QUESTION, "tools": TOOLS, "stream": True, **script(call, pause=4 / len(call))}
    _, *waiting, last = (event["choices"][0]["delta"] for event in server.fetch("/v1/chat/completions", request).events)
    assert waiting and not any(waiting) and last["tool_calls"][0]["function"]["name"] == "now"


@pytest.fixture
def accepts(tmp_path):
    """Whether a job's grammar allows the text and then the end, with the tokenizer that is by then in `tmp_path`."""
    with contextlib.ExitStack() as stack:
        grammars = functools.cache(lambda: stack.enter_context(matching.open_grammars(tmp_path)))

        def accepts(made, text, params=None, **options):
            job = made.chat(Conversation(messages=QUESTION, **options), params or SamplingParams())
            lead = len(made.tokenizer.encode("</s>", False))  # at the start, SentencePiece would add a space
            ids = made.tokenizer.encode("</s>" + text, False)[lead:]
            return matching.accepts(grammars(), job.sampling.grammar, ids, 2)

        yield accepts


@pytest.mark.parametrize("as_tokens", [False, True])
@pytest.mark.parametrize("name", SAMPLES)
def test_forced_calls_follow_the_format(tmp_path, accepts, name, as_tokens):
    markers = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", *DEEPSEEK] if as_tokens else None
    made = prompter(tmp_path, PLAIN, markers, name)
    both = SAMPLES[name].replace(" </tool_call> ", "")
    one = FORMATS[name].write([("now", "{}")])
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert accepts(made, both, **required)
    assert not accepts(made, both.replace("city", "town"), **required)
    assert not accepts(made, both.replace('```"}', '```", "more": 1}'), **required)
    assert not accepts(made, "Hello", **required)
    assert not accepts(made, both, **required, parallel_tool_calls=False)
    for function, allowed in (("now", True), ("weather", False)):
        named = {"type": "function", "function": {"name": function}}
        subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
        for choice in (named, subset):
            assert accepts(made, one, tools=TOOLS, tool_choice=choice) == allowed


def test_only_a_strict_tool_needs_every_keyword_enforced(tmp_path, accepts):
    made = prompter(tmp_path, PLAIN, None)
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    text = FORMATS["hermes"].write([("f", '{"a": [1]}')])
    assert accepts(made, text, tools=[{"function": function}], tool_choice="required")
    with pytest.raises(RequestError, match="uniqueItems"):
        accepts(made, text, tools=[{"function": function | {"strict": True}}], tool_choice="required")


def test_hundreds_of_described_tools_can_be_forced(tmp_path, accepts):
    made = prompter(tmp_path, PLAIN, None)
    made.max_model_len = 1 << 20
    properties = {f"p{n}": {"type": "string", "description": "Words. " * 20} for n in range(8)}
    tools = [{"function": {"name": f"f{n}", "parameters": {"properties": properties}}} for n in range(400)]
    text = FORMATS["hermes"].write([("f399", r'{"p7": "Z\u00fcrich"}')])
    assert accepts(made, text, tools=tools, tool_choice="required")


@pytest.mark.parametrize("markers", [[], ["</think>"]])
def test_a_constraint_starts_after_the_thought(tmp_path, accepts, markers):
    made = prompter(tmp_path, R1, markers + DEEPSEEK)
    params = SamplingParams(structured_outputs={"choice": ["yes", "no"]})
    assert accepts(made, "Hm.\nSo.</think>\n\nyes", params)
    assert not accepts(made, "Hm.</think>maybe", params)
    assert not accepts(made, "yes", params)
    assert accepts(made, "</think>" + SAMPLES["deepseek_v3"], params, tools=TOOLS)


def test_streamed_calls_equal_unstreamed_ones(tmp_path):
    """The markers are special tokens here, which would otherwise be left out of the text."""
    tokenizer = sentencepiece_checkpoint(tmp_path, None, ["</think>", *DEEPSEEK])
    (tmp_path / "r1.jinja").write_bytes(b"\xef\xbb\xbf" + R1.replace("\n", "\r\n").encode())
    ids = tokenizer.encode("</s>why</think>\n\nOne moment.<s>" + SAMPLES["deepseek_v3"]).ids[2:]
    with Server(tmp_path, "--chat-template", tmp_path / "r1.jinja", command=SCRIPTED) as server:
        chat = server.client().chat.completions
        request = {"model": "m", "messages": QUESTION, "extra_body": script(ids, pause=0.001)}
        whole = chat.create(**request, tools=TOOLS).choices[0]
        strict = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
        with chat.stream(**request, tools=strict) as stream:
            streamed = stream.get_final_completion().choices[0]
        for choice in (whole, streamed):
            message = choice.message
            assert (message.reasoning_content, message.content) == ("why", "One moment.")
            assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
            assert len({call.id for call in message.tool_calls}) == 2
            assert choice.finish_reason == "tool_calls"
        assert json.loads(whole.message.tool_calls[0].function.arguments)["city"].startswith("Zürich")
        unasked = chat.create(**request, tools=TOOLS, tool_choice="none").choices[0]
        assert (unasked.message.tool_calls, unasked.finish_reason) == (None, "stop")


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_replayed_reasoning_reaches_the_template(tmp_path, key):
    made = prompter(tmp_path, "{{ messages[-1].reasoning_content }}")
    assert made.render(Conversation(messages=[*QUESTION, {"role": "assistant", key: "why"}])) == "why"
