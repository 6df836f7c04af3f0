"""Measurements of gpu-check that need an engine in the process. `probes.py NAME JSON` prints JSON."""

import contextlib
import gc
import importlib.metadata
import importlib.util
import json
import platform
import statistics
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

NEEDED = "pydantic fastapi uvicorn httptools uvloop llguidance prometheus_client typer pytest hypothesis"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def machine():
    def version(name):
        return importlib.metadata.version(name) if importlib.util.find_spec(name) else None

    return {
        "gpu": torch.cuda.get_device_name() if DEVICE == "cuda" else "none (rehearsal)",
        "gpu_found": DEVICE == "cuda",
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda}
        | {name: version(name) for name in ("torch", "triton", "transformers")},
        "missing": [name for name in NEEDED.split() if not importlib.util.find_spec(name)],
    }


def bf16(config, scratch, toy):
    import agreement
    from octavo.engine.device import open_device

    sizes = agreement.TOY if toy else agreement.FULL
    figures = agreement.check(config, Path(scratch) / f"random-{config}", open_device(DEVICE), sizes)
    assert not figures["problems"], json.dumps(figures, indent=1)
    return figures


def weights(model, scratch, dtype):
    """Logprobs through chunked prefill and decode, against transformers in fp32.

    In bf16 the yardstick is how far transformers' own bf16 strays.
    """
    import numpy as np
    import transformers
    from octavo.configs.checkpoint import Checkpoint
    from octavo.configs.families import read_architecture
    from octavo.configs.tensors import weight_bytes
    from octavo.tools.corpus import Reader
    from support.running import TOLERANCE, answer, random_tokens, requests_for, start
    from support.tiny import tiny_checkpoint

    lengths = (700, 129, 33)
    if model:
        texts = Reader(Checkpoint.find(model)).passages(max(lengths), len(lengths))
    else:
        model = tiny_checkpoint(Path(scratch) / "tiny")
        texts = [random_tokens(length) for length in lengths]
    needed = weight_bytes(read_architecture(Checkpoint.find(model).read_json("config.json")), 4)
    fits_fp32 = DEVICE == "cpu" or needed < 0.85 * torch.cuda.mem_get_info()[0]
    if dtype == "float32" and not fits_fp32:
        return {"skipped": "the model does not fit in fp32"}

    requests = requests_for([text[:length] for text, length in zip(texts, lengths, strict=True)], 40, prompt_logprobs=0)
    with contextlib.closing(start(model, DEVICE, dtype=dtype)) as engine:
        answers = answer(engine, requests)
    del engine
    ours = np.concatenate([each.prompt_logprobs + each.logprobs for each in answers])
    sequences = [[*request.prompt, *each.tokens] for request, each in zip(requests, answers, strict=True)]

    @torch.no_grad()
    def theirs(dtype):
        gc.collect()
        torch.cuda.empty_cache()
        reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(DEVICE)
        rows = [torch.tensor(each, device=DEVICE) for each in sequences]
        logprobs = (reference(row[None]).logits[0, :-1].float().log_softmax(1) for row in rows)
        return (
            torch.cat([each.gather(1, row[1:, None])[:, 0] for each, row in zip(logprobs, rows, strict=True)])
            .cpu()
            .numpy()
        )

    truth = theirs(torch.float32 if fits_fp32 else torch.bfloat16)
    errors = np.abs(ours - truth)
    figures = {"tokens": len(ours), "mean_error": float(errors.mean()), "max_error": float(errors.max())}
    if dtype == "float32":
        assert errors.max() <= TOLERANCE, figures
    else:
        figures["mean_error_allowed"] = 2 * float(np.abs(theirs(torch.bfloat16) - truth).mean()) if fits_fp32 else 0.1
        assert errors.mean() <= figures["mean_error_allowed"], figures
    return figures


def experts(model):
    """Random weights may send every token to the same experts, and a step that reads few is quick."""
    from support.running import answer, random_tokens, requests_for, start

    settings = {"load_format": "dummy", "dtype": "auto", "enforce_eager": True, "speculation": False}
    engine = start(model, DEVICE, kv_cache_tokens=16384, max_num_seqs=64, max_num_batched_tokens=4096, **settings)
    backend, hit = engine.worker.runner.backend, {}

    def route(logits, bias, routing, slots, inner=backend.route):
        picks, shares = inner(logits, bias, routing, slots)
        hit.setdefault(len(picks), []).append(len(picks[picks < routing.experts].unique()))  # not the shared ones
        return picks, shares

    backend.route = route
    batches = (1, 8, 32, 64)
    for rows in batches:
        answer(engine, requests_for([random_tokens(48, seed=rows * 100 + row) for row in range(rows)], 16))
    return {"distinct_experts_by_batch": {rows: statistics.mean(hit[rows]) for rows in batches}}


def restore(model, length):
    """Prompts are pushed out to the host and asked for again, while other requests keep the device busy."""
    from octavo.configs.sampling import Sampling
    from octavo.engine.messages import Request
    from support.running import random_tokens, start

    prompts = [random_tokens(length, seed) for seed in range(6)]
    settings = {"load_format": "dummy", "dtype": "auto", "speculation": False, "max_num_batched_tokens": length // 4}
    engine = start(model, DEVICE, kv_cache_tokens=4 * length, host_cache_gb=length / 1024, **settings)
    worker, arena, loads, rates = engine.worker, engine.worker.runner.arena, {}, []

    def start_transfers(transfers, inner=worker.start_transfers):
        loads.update({each.id: each.pages for each in transfers if not each.to_host})
        inner(transfers)

    def finish_transfer(transfer, seconds, inner=engine.scheduler.finish_transfer):
        assert seconds is not None, "a copy failed"
        if pages := loads.pop(transfer, None):
            rates.append((len(pages) * arena.shape[1], seconds))
            # The request is still parked, so its pages must hold what the host's do.
            for page, copy in pages:
                slab, row = worker.host.memory.pages[copy]
                assert torch.equal(arena[page].cpu(), slab[row]), "a restored page differs"
        inner(transfer, seconds)

    worker.start_transfers, engine.scheduler.finish_transfer = start_transfers, finish_transfer
    logprobs = {}
    for request, prompt in enumerate(prompts * 2):
        for helper in (-1, -2):
            engine.abort(helper - 2 * request + 2)
            engine.submit(Request(helper - 2 * request, random_tokens(8, helper), Sampling(length // 8)))
        engine.submit(Request(request, prompt, Sampling(1, logprobs=0)))
        while request not in logprobs:
            outputs = engine.step()
            assert not any(finish.error for finish in outputs.finished.values())
            logprobs |= {key: float(value.chosen[0]) for key, value in outputs.logprobs.items()}
    assert rates, "nothing was restored"
    drift = max(abs(logprobs[index] - logprobs[index + len(prompts)]) for index in range(len(prompts)))
    assert drift < 0.25, f"a restored prompt's logprob moved by {drift}"

    pinned, target = worker.device.allocate_host(1 << 28), worker.device.allocate(1 << 28)
    for _ in range(2):
        began, ended = worker.device.transfer([(target, pinned)], to_host=False)
        ended.synchronize()
    ceiling = len(pinned) / began.elapsed_time(ended) / 1e6
    rate = sum(size for size, _ in rates) / sum(seconds for _, seconds in rates) / 1e9
    return {
        "tokens_from_host": engine.stats().host_hit_tokens,
        "restore_gb_per_s": rate,
        "pinned_copy_gb_per_s": ceiling,
        "share_of_pinned_copy": rate / ceiling,
        "max_logprob_drift": drift,
    }


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        figures = {probe.__name__: probe for probe in (machine, bf16, weights, experts, restore)}[sys.argv[1]](
            **json.loads(sys.argv[2])
        )
        print(figures)
    print(json.dumps(figures))
