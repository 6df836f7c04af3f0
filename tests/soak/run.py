"""`make soak`: mixed requests on loopback, to a real server whose pool is too small for them.

The model is a tiny random Llama, so that transformers can check every token of every answer afterwards. Hostile
grammars, giant fields, idle connections and a flooding key come beside them. Then a real model times a light key's
first token beside that flood.
"""

import argparse
import contextlib
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

sys.path.insert(0, str(Path(__file__).parents[1]))

from octavo.configs.vocabulary import SYNTHETIC_TEMPLATE, synthetic_tokenizer
from soak.abuse import giant_fields, hostile_grammar, idle_connections
from soak.flood import FLOOD_KEY, flooding, light_key_beside_the_flood
from support.serving import Server, bearer, until
from support.tiny import tiny_checkpoint

KINDS = {"greedy": 25, "long": 10, "sampled": 15, "chat": 15, "constrained": 5, "stop": 5, "hang-up": 15, "bad": 10}
KINDS |= {"hostile grammar": 1, "giant fields": 1}
KEYS = "key-0", "key-1", FLOOD_KEY
BAD = [{"n": 0}, {"prompt": [999]}, {"max_tokens": 10**6}, {"guided_regex": "("}, {"temperature": float("nan")}]
PATTERN = "[a-f]{8,24}"
TOLERANCE = 0.002
GROWTH_MIB = {"front": 100, "engine": 8}  # the front holds a giant request at some readings, and none at others
MOST_SLOWDOWN = 3  # of the light key's first token


def letters(rng, count):
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz ", k=count))


def send(server, number):
    """Returns the kind of request, and (prompt, tokens, logprobs or None if greedy) for each choice."""
    rng = random.Random(number)
    [kind] = rng.choices(list(KINDS), KINDS.values())
    document = letters(random.Random(-rng.randrange(1, 60)), 256)[: rng.choice([0, 100, 256, 256])]
    text = f"{document} {number} {letters(rng, rng.randrange(60))}"
    path, prompt = "/v1/completions", text
    body = {"prompt": text, "max_tokens": rng.randrange(1, 100), "temperature": 0, "return_token_ids": True}
    body |= {"stream": rng.random() < 0.5, "priority": rng.choice([0, 0, 0, -1])}
    headers = bearer(f"key-{number % 2}")
    if abuse := {"hostile grammar": hostile_grammar, "giant fields": giant_fields}.get(kind):
        abuse(server, rng, headers)
        return kind, []
    if kind == "hang-up":
        with contextlib.closing(server.send(path, body | {"max_tokens": 500, "ignore_eos": True}, headers)) as held:
            held.getresponse().read(rng.randrange(3000)) if body["stream"] else time.sleep(rng.random())
        return kind, []
    if kind == "bad":
        assert server.fetch(path, rng.choice([*(body | fields for fields in BAD), b"{"]), headers).status == 400
        return kind, []
    if kind == "chat":
        path, prompt = "/v1/chat/completions", f"user:{text}\nassistant:"
        body["messages"] = [{"role": "user", "content": text}]
    body |= {
        "sampled": {"temperature": 1, "top_p": 0.9, "n": rng.choice([1, 3]), "logprobs": 1, "presence_penalty": 0.5},
        "constrained": {"guided_regex": PATTERN, "max_tokens": 30, "logprobs": 0},
        "long": {"max_tokens": 500, "ignore_eos": True},
        "stop": {"stop": list("abcdefgh")},
    }.get(kind, {})

    reply = server.fetch(path, body, headers)
    assert reply.status == 200, reply.body
    pieces = [choice for event in (reply.events if body["stream"] else [reply.json]) for choice in event["choices"]]
    answers = []
    for index in range(body.get("n", 1)):
        own = [piece for piece in pieces if piece["index"] == index]
        assert [bool(piece["finish_reason"]) for piece in own] == [False] * (len(own) - 1) + [True]
        tokens = [token for piece in own for token in piece.get("token_ids", ())]
        assert tokens and (own[-1]["finish_reason"] == "stop" or len(tokens) == body["max_tokens"])
        assert kind != "constrained" or re.fullmatch(PATTERN, "".join(piece["text"] for piece in own))
        scores = [x for piece in own for x in piece["logprobs"]["token_logprobs"]] if "logprobs" in body else None
        answers.append((list(prompt.encode()), tokens, scores))
    return kind, answers


@torch.inference_mode()
def worst_error(folder, answers):
    """A greedy token should have the best logprob, and any other the logprob that came with it."""
    model, worst = transformers.AutoModelForCausalLM.from_pretrained(folder), 0.0
    for prompt, tokens, scores in answers:
        rows = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        claimed = rows.max(-1).values if scores is None else torch.tensor(scores)
        worst = max(worst, (rows[range(len(tokens)), tokens] - claimed).abs().max().item())
    return worst


def write_checkpoint(folder):
    tiny_checkpoint(Path(folder), vocab_size=256, max_position_embeddings=1024)
    tokenizer = synthetic_tokenizer(256)
    # It caches 10,000 words. Were each prompt one word, filling that cache would look like a leak.
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "chat_template.jinja").write_text(SYNTHETIC_TEMPLATE)


def send_everything(server, requests, concurrency):
    """Returns a report, and the answers."""
    processes = {"front": psutil.Process(server.process.pid), "engine": server.engine}
    kinds, answers, memory, started = Counter(), [], {name: [] for name in processes}, time.monotonic()
    with (
        idle_connections(server, 300),
        flooding(server, longest_prompt=900) as flood,
        ThreadPoolExecutor(concurrency) as pool,
    ):
        for kind, some in pool.map(lambda number: send(server, number), range(requests)):
            kinds[kind] += 1
            answers += some
            if kinds.total() % (requests // 5) == 0:
                for name, process in processes.items():
                    memory[name].append(process.memory_info().rss >> 20)
    return {"requests": kinds, "flood": flood, "seconds": round(time.monotonic() - started), "rss_mib": memory}, answers


def mixed_load(requests, concurrency):
    flags = ["--kv-cache-tokens", 4096, "--host-cache-gb", 0.02, "--max-num-seqs", 64, "--read-timeout", 10]
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder)
        with Server(folder, *flags, "--api-key", ",".join(KEYS), key=KEYS[0]) as server:
            report, answers = send_everything(server, requests, concurrency)
            until(lambda: not any(map(server.stats().get, ("running", "waiting", "pages_used"))), 30)
            stats = server.stats()
            for key in KEYS:
                server.fetch("/reset_prefix_cache", b"", bearer(key))
            until(lambda: not any(map(server.stats().get, ("pages_cached", "pages_offloaded"))), 30)
            server.process.terminate()
            assert server.process.wait(60) == 0
        error = worst_error(folder, answers)

    report |= {key: stats[key] for key in ("generated_tokens", "preemptions", "device_hit_tokens", "host_hit_tokens")}
    print(json.dumps(report | {"answers_checked": len(answers), "worst_logprob_error": error}), flush=True)
    assert error < TOLERANCE, "an answer is not the model's"
    assert stats["preemptions"] > requests / 10 and stats["host_hit_tokens"], "the pool was not small enough"
    assert report["flood"][200], "the flooding key was starved"
    assert all(sizes[-1] - sizes[1] <= GROWTH_MIB[name] for name, sizes in report["rss_mib"].items()), "memory grew"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000, help="0 skips the mixed load")
    parser.add_argument("--concurrency", type=int, default=200)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the light key's timing")
    options = parser.parse_args()
    if options.requests:
        mixed_load(options.requests, options.concurrency)
    print(json.dumps(report := light_key_beside_the_flood(options.model)))
    assert report["beside_the_flood_ms"] <= MOST_SLOWDOWN * report["alone_ms"], "the flood holds the light key up"


if __name__ == "__main__":
    main()
