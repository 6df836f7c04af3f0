"""Real clients, unchanged, against SmolLM2. run.py starts the server and this file."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pydantic
import pytest

URL, MODEL, KEY = (os.environ[name] for name in ("SERVER_URL", "SERVER_MODEL", "OPENAI_API_KEY"))
QUESTION = "What is the capital of France?"
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Laos": "Vientiane",
}


class Capital(pydantic.BaseModel):
    """Records a capital."""

    city: Literal["Paris", "Rome"]


def test_langchain():
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=f"{URL}/v1", model=MODEL, temperature=0, max_tokens=40)
    reply = chat.invoke(QUESTION)
    assert "Paris" in reply.content and reply.usage_metadata["output_tokens"]
    assert "".join(chunk.content for chunk in chat.stream(QUESTION)) == reply.content
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Capital, method=method).invoke(QUESTION), Capital)
    called = chat.bind_tools([Capital], tool_choice="any", parallel_tool_calls=False).invoke(QUESTION)
    [call] = called.tool_calls
    followed = chat.invoke([HumanMessage(QUESTION), called, ToolMessage("Recorded.", tool_call_id=call["id"])])
    assert followed.usage_metadata["input_tokens"] > reply.usage_metadata["input_tokens"]


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(provider):
    import litellm

    litellm.telemetry = False

    def ask(content=QUESTION, **options):
        fixed = {"model": f"{provider}/{MODEL}", "api_base": f"{URL}/v1", "api_key": KEY, "temperature": 0}
        return litellm.completion(messages=[{"role": "user", "content": content}], max_tokens=40, **fixed | options)

    text = ask().choices[0].message.content
    assert "Paris" in text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True)) == text
    tool = {"type": "function", "function": {"name": "Capital", "parameters": Capital.model_json_schema()}}
    [call] = (
        ask(tools=[tool], tool_choice={"type": "function", "function": {"name": "Capital"}})
        .choices[0]
        .message.tool_calls
    )
    Capital.model_validate_json(call.function.arguments)
    with pytest.raises(litellm.ContextWindowExceededError):
        ask("word " * 20_000)
    with pytest.raises(litellm.AuthenticationError):
        ask(api_key="wrong")


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm(tmp_path, route):
    options = {
        "backend": f"kind=openai_http,target={URL},request_format={route},api_key={KEY}",
        "profile": "kind=concurrent,streams=2",
        "constraint": "kind=max_requests,count=6",
        "data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "output": "kind=json,path=report.json",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", "--disable-progress"]
    subprocess.run([*command, *(f"--{name}={value}" for name, value in options.items())], cwd=tmp_path, check=True)
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    assert metrics["request_totals"]["successful"] >= 5 and metrics["request_totals"]["errored"] == 0
    assert metrics["output_token_count"]["successful"]["mean"] == 8


def test_lm_eval_scores_equal_its_transformers_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [
        {"text": f"The capital of {country} is", "choices": list(CAPITALS.values()), "label": index, "city": city}
        for index, (country, city) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.json")}}
    common |= {"test_split": "train", "doc_to_text": "text"}
    stops = {"until": [".", ",", "\n", "!", "?"], "max_gen_toks": 8, "do_sample": False}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "write": {"output_type": "generate_until", "doc_to_target": " {{city}}", "generation_kwargs": stops},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def evaluate(backend, arguments):
        return lm_eval.simple_evaluate(
            backend, arguments, list(tasks), task_manager=manager, batch_size=4, device="cpu", bootstrap_iters=0
        )

    ours = evaluate("local-completions", f"model={MODEL},base_url={URL}/v1/completions")
    theirs = evaluate("hf", f"pretrained={MODEL},dtype=float32")
    assert ours["results"] == theirs["results"] and ours["results"]["pick"]["acc,none"] > 0.5
    for name in tasks:
        for got, expected in zip(ours["samples"][name], theirs["samples"][name], strict=True):
            for mine, reference in zip(got["filtered_resps"], expected["filtered_resps"], strict=True):
                assert mine == (
                    reference if name == "write" else (pytest.approx(reference[0], abs=0.002), reference[1])
                )
