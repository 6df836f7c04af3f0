"""The whole product, from a socket or a script to a real engine."""

import json
import math
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import openai
import psutil
import pydantic
import pytest
from octavo import LLM, OctavoError, SamplingParams
from support.serving import OCTAVO, Server, ended, environment, until

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
SEVEN = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}


@pytest.fixture(scope="module")
def real(smol):
    flags = "--dtype", "float32", "--kv-cache-tokens", 4096, "--api-key", "one,two"
    with Server(smol, *flags, key="one") as server:
        yield server


@pytest.fixture(scope="module")
def chat(real):
    return lambda **options: real.client().chat.completions.create(**{"model": "m", "messages": FRANCE} | options)


@pytest.fixture(scope="module")
def complete(real):
    return lambda key=None, **options: real.client(key).completions.create(model="m", **options)


def test_answers_and_scores_equal_transformers(smol, chat, complete):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smol)
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(FRANCE, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=12)[0]
    answer = tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    for greedy in ({"temperature": 0}, {"temperature": 1e-40}, {"top_p": 0}):
        assert chat(max_tokens=12, **greedy).choices[0].message.content == answer
    chunks = chat(max_tokens=12, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer

    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()
    for _ in range(2):  # the second time, the prompt is cached
        scores = complete(prompt=ids.tolist(), echo=True, max_tokens=0, logprobs=1).choices[0].logprobs
        assert scores.token_logprobs[1:] == pytest.approx(expected, abs=0.002)


def test_logprobs_come_before_filters(complete):
    scores = complete(prompt="Once upon", max_tokens=3, logprobs=5, extra_body={"top_k": 1}).choices[0].logprobs
    for chosen, top in zip(scores.token_logprobs, scores.top_logprobs, strict=True):
        assert len(top) == 5 and chosen == max(top.values()) and min(top.values()) > -100
        assert sum(map(math.exp, top.values())) < 1


def test_seeded_choices_differ_and_repeat(complete):
    def texts(**seed):
        choices = complete(prompt="My favourite word is", n=4, max_tokens=8, temperature=1.5, **seed).choices
        assert [(choice.index, bool(choice.finish_reason)) for choice in choices] == [(n, True) for n in range(4)]
        return [choice.text for choice in choices]

    first = texts(seed=-5)
    assert len(set(first)) == 4 and texts(seed=-5) == first
    assert texts() != texts()


def test_keys_and_salts_share_nothing(real, complete):
    def cached(key, salt=None):
        reply = complete(key, prompt=list(range(100, 170)), max_tokens=1, n=2, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    owners = [("one", None), ("two", None), ("one", "salt")]
    assert [cached(*owner) for owner in owners] == [0, 0, 0]
    assert [cached(*owner) for owner in owners] == [69, 69, 69]
    assert real.fetch("/reset_prefix_cache", method="POST").status == 200
    assert [cached(*owner) for owner in owners] == [0, 69, 0]


def test_a_prompt_larger_than_the_pool_is_refused_and_the_next_served(complete):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        complete(prompt=[100] * 5000)
    assert complete(prompt="Hello", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_frees_its_pages(real, stream):
    connection = real.send("/v1/completions", {"prompt": "a", "max_tokens": 3000, "ignore_eos": True, "stream": stream})
    until(lambda: real.stats()["pages_used"])
    before = real.stats()["generated_tokens"]
    connection.close()
    until(lambda: real.stats()["pages_used"] == 0)
    assert real.stats()["generated_tokens"] - before < 2000


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    coastal: bool


def test_structured_output(real, chat):
    parsed = real.client().chat.completions.parse(model="m", messages=FRANCE, response_format=Capital, n=2)
    assert all(isinstance(choice.message.parsed, Capital) for choice in parsed.choices)
    messages = [{"role": "user", "content": 'Repeat this JSON: {"a": 1}'}]
    reply = chat(messages=messages, response_format={"type": "json_object"}, temperature=0, max_tokens=60)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)

    def constrained(fields):
        try:
            return chat(extra_body=fields).choices[0].message.content
        except openai.BadRequestError as error:
            return error.message

    bodies = [
        {"structured_outputs": {"regex": r"\d{3}-\d{2}"}},
        {"guided_regex": "("},
        {"guided_choice": ["oui", "non"]},
    ]
    digits, refusal, choice = ThreadPoolExecutor().map(constrained, bodies)
    assert re.fullmatch(r"\d{3}-\d{2}", digits) and "invalid regex" in refusal and choice in ("oui", "non")


@pytest.mark.parametrize(
    ("response_format", "answer"),
    [
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": SEVEN}}, {"a": 7}),
        ({"type": "json_schema", "json_schema": SEVEN}, {"a": 7}),
        ({"type": "json_schema", "json_schema": {"name": "n", "strict": True} | SEVEN}, {"a": 7}),
        ({"type": "json_schema", "json_schema": {"const": None}}, None),
        ({"type": "json_schema", "schema": SEVEN}, {"a": 7}),
        ({"type": "json_object", "schema": SEVEN}, {"a": 7}),
        ({"type": "json_object", "json_schema": {"schema": SEVEN}}, {"a": 7}),
    ],
)
def test_a_schema_is_enforced_wherever_clients_put_it(chat, response_format, answer):
    assert json.loads(chat(max_tokens=20, response_format=response_format).choices[0].message.content) == answer


def test_a_forced_call_and_its_result(real, chat):
    tools = [openai.pydantic_function_tool(Capital)]
    options = {"model": "m", "messages": FRANCE, "tools": tools, "temperature": 0}
    named = {"type": "function", "function": {"name": "Capital"}}
    message = real.client().chat.completions.parse(**options, tool_choice=named).choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital) and message.content is None
    with real.client().chat.completions.stream(**options, tool_choice="required", parallel_tool_calls=False) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    messages = [*FRANCE, message, {"role": "tool", "tool_call_id": call.id, "content": "Paris"}]
    assert chat(messages=messages, tools=tools, max_tokens=4).usage.completion_tokens


def test_octavo_chat(real):
    def run(text, key):
        command = [*OCTAVO, "chat", "--url", real.url, "--temperature", "0", "--max-tokens", "12"]
        return subprocess.run(command, input=text, env=environment(OCTAVO_API_KEY=key), capture_output=True, text=True)

    assert "Paris" in run("What is the capital of France?\n", "one").stdout
    refused = run("Hello\n", "wrong")
    assert refused.returncode == 1 and refused.stderr.startswith(f"octavo: {real.url}/v1/models needs a valid key")


def test_a_script_with_no_main_guard_and_octavo_generate_agree(tiny, tmp_path):
    model = tiny("llama")
    (tmp_path / "job.py").write_text(
        "import sys, psutil\n"
        "from transformers import PreTrainedTokenizerFast\n"
        "had_torch = 'torch' in sys.modules\n"  # older transformers import it
        "from octavo import LLM, SamplingParams\n"
        f"llm = LLM({model!r}, load_format='dummy', kv_cache_tokens=256)\n"
        "print(llm.generate('hello', SamplingParams(seed=3, temperature=2))[0].outputs[0].text)\n"
        "assert ('torch' in sys.modules) == had_torch\n"
        "print(psutil.Process().children()[0].pid, file=sys.stderr)\n"
    )
    flags = ["--load-format", "dummy", "--kv-cache-tokens", "256", "--seed", "3", "--temperature", "2"]
    job = subprocess.run([sys.executable, tmp_path / "job.py"], capture_output=True, check=True)
    generate = [sys.executable, "-X", "importtime", *OCTAVO[1:], "generate", model, "hello", "--max-tokens", "16"]
    command = subprocess.run([*generate, *flags], capture_output=True)
    assert b" torch._C" not in command.stderr
    assert len(job.stdout) > 1 and job.stdout == command.stdout
    typed = [*OCTAVO, "generate", model, "-", *flags, "--max-model-len", "21"]  # which leaves 16 tokens
    assert subprocess.check_output(typed, input=b"\xef\xbb\xbfhello") == job.stdout
    assert not psutil.pid_exists(int(job.stderr.split()[-1]))


def test_llm(tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 2.0, "do_sample": false}')
    others = set(psutil.Process().children())
    with LLM(model, load_format="dummy", kv_cache_tokens=512) as llm:
        [engine] = set(psutil.Process().children()) - others
        params = SamplingParams(max_tokens=4, n=2, ignore_eos=True, logprobs=2, prompt_logprobs=0)
        results = llm.generate(["abc", [97, 98, 99], {"prompt_token_ids": [97, 98, 99]}, "other"], params)
        assert [result.prompt for result in results] == ["abc", None, None, "other"]
        assert len({tuple(output.token_ids) for result in results[:3] for output in result.outputs}) == 1
        assert [entry and list(entry) for entry in results[0].prompt_logprobs] == [None, [98], [99]]
        output = results[0].outputs[1]
        assert [max(top, key=lambda id: top[id].logprob) for top in output.logprobs] == output.token_ids
        assert [sorted(each.rank for each in top.values()) for top in output.logprobs] == [[1, 2]] * 4
        assert output.cumulative_logprob == sum(max(each.logprob for each in top.values()) for top in output.logprobs)
        [ended_early] = llm.generate("abc", SamplingParams(stop_token_ids=output.token_ids[:1]))[0].outputs
        assert (ended_early.stop_reason, output.stop_reason) == (output.token_ids[0], None)
        with pytest.raises(OctavoError, match="must be a SamplingParams"):
            llm.generate("a", {"max_tokens": 2})

        [reply] = llm.chat(FRANCE, SamplingParams(structured_outputs={"choice": ["Paris"]}))
        assert (reply.outputs[0].text, reply.outputs[0].finish_reason) == ("Paris", "stop")
        assert llm.chat([FRANCE, FRANCE])[1].num_cached_tokens == len(reply.prompt_token_ids) - 1
        assert llm.generate([]) == []
        with pytest.raises(OctavoError, match="outside the vocabulary"):
            llm.generate([[5], [250]])
        with pytest.raises(OctavoError, match="not valid Unicode"):
            llm.generate("cut \ud83d")
        bad, good = llm.generate(["a", "b"], [SamplingParams(structured_outputs={"regex": regex}) for regex in "(x"])
        assert "invalid regex" in bad.error and not bad.outputs and good.outputs[0].text == "x"
        assert bad.error.endswith("unclosed group")
    assert ended(engine)
    with pytest.raises(OctavoError, match="closed"):
        llm.generate("a")
    with pytest.raises(OctavoError, match="no setting max_len"):
        LLM(model, max_len=5)


def test_a_checkpoint_that_the_engine_refuses_is_one_message(tiny, tmp_path):
    from support.serving import sentencepiece_checkpoint

    sentencepiece_checkpoint(tmp_path, None)
    shutil.copy(Path(tiny("llama"), "config.json"), tmp_path)
    (tmp_path / "consolidated.safetensors").touch()
    result = subprocess.run([*OCTAVO, "serve", tmp_path, "--port", "0"], capture_output=True, text=True)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith("octavo: ") and "consolidated.safetensors" in line
