"""`octavo` with a scripted engine: run this file in place of the command.

A request's `cache_salt` is its script, as JSON. `say` is the tokens or the text to produce, `per_step` how many
come at once, `pause` the seconds before each step, and `then` what follows them: "stop" (the default), "repeat",
"error", "die" or "hang". It first waits `compile` seconds for its grammar, and with `stuck` it is never computed.
With `report`, it says that field of its `Sampling`. With no script a request repeats its prompt.
"""

import itertools
import json
import os
import sys
import time
from dataclasses import fields

import numpy as np
from octavo.configs.checkpoint import Checkpoint
from octavo.engine import child, process
from octavo.engine.messages import EngineInfo, Finish, Logprobs, Outputs, Stats


def logprobs(tokens, alternatives):
    """A token's logprob is minus its id. The alternatives are ids 0xF0 up, and the second has no chance."""
    top = np.array([-0.5, -np.inf, *[-1e30] * 18])[:alternatives]
    ids = np.arange(0xF0, 0xF0 + alternatives)
    return Logprobs(-np.array(tokens, float), np.tile(ids, (len(tokens), 1)), np.tile(top, (len(tokens), 1)))


class Scripted:
    def __init__(self, request):
        self.request, self.count, self.started = request, 0, False
        self.script = json.loads(request.salt) if request.salt.startswith('{"') else {"then": "repeat"}
        self.then = self.script.get("then", "stop")
        say = self.script.get("say", request.prompt)
        if "report" in self.script:
            say = str(getattr(request.sampling, self.script["report"]))
        say = list(say.encode() if isinstance(say, str) else say)
        if self.then == "stop":
            say.append(max(request.sampling.stop_ids))
        self.tokens = itertools.cycle(say) if self.then == "repeat" else iter(say)
        self.compiled_at = time.monotonic() + self.script.get("compile", 0)
        self.due = self.compiled_at + self.script.get("pause", 0)

    def step(self, outputs):
        id, prompt, sampling = self.request.id, self.request.prompt, self.request.sampling
        self.due = time.monotonic() + self.script.get("pause", 0)
        if not self.started:
            self.started, outputs.started[id] = True, 0
            if sampling.prompt_logprobs is not None:
                outputs.prompt_logprobs[id] = logprobs(prompt[1:], sampling.prompt_logprobs)
        wanted = min(self.script.get("per_step", 1), sampling.max_tokens - self.count)
        if tokens := list(itertools.islice(self.tokens, wanted)):
            self.count += len(tokens)
            outputs.tokens[id] = tokens
            if sampling.logprobs is not None:
                outputs.logprobs[id] = logprobs(tokens, sampling.logprobs)
        if tokens and tokens[-1] in sampling.stop_ids:
            outputs.finished[id] = Finish("stop")
        elif self.count == sampling.max_tokens:
            outputs.finished[id] = Finish("length")
        elif not tokens and self.then == "error":
            outputs.finished[id] = Finish("error", "The logits were not finite.")
        elif not tokens:
            os._exit(3) if self.then == "die" else time.sleep(1000)


class StandIn:
    def __init__(self, settings):
        config = Checkpoint.find(settings.model).read_json("config.json")
        time.sleep(config.get("loading_seconds", 0))
        limits = config["vocab_size"], settings.max_model_len or 4096, settings.max_num_seqs or 256, 512
        self.info = EngineInfo("cpu", "cpu", "float32", "float32", *limits, 1 << 20, 4096, 1000, 200, 32000, False)
        self.sequences = {}
        self.steps = 0

    @property
    def busy(self):
        return bool(self.sequences)

    def submit(self, request):
        self.sequences[request.id] = Scripted(request)

    def abort(self, id):
        self.sequences.pop(id, None)

    def reset_prefixes(self, tenant):
        pass

    def prepare(self):
        return False

    def step(self):
        outputs, now = Outputs(), time.monotonic()
        running = [each for each in self.sequences.values() if each.compiled_at <= now and "stuck" not in each.script]
        self.steps += bool(running)
        if not (due := [sequence for sequence in running if sequence.due <= now]):
            time.sleep(0.002)
        for sequence in due:
            sequence.step(outputs)
        for id in outputs.finished:
            del self.sequences[id]
        return outputs

    def stats(self):
        compiling = sum(sequence.compiled_at > time.monotonic() for sequence in self.sequences.values())
        known = {"running": len(self.sequences) - compiling, "waiting": compiling, "compiling": compiling}
        known |= {"computed_tokens": self.steps, "pages_used": 300}
        known |= {"pages_shared": 100, "pages_cached": 200, "pages_offloaded": 50}
        return Stats(**{field.name: known.get(field.name, 0) for field in fields(Stats)})


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        child.host(StandIn)
    else:
        from octavo import cli

        process.COMMAND = [sys.executable, __file__]
        cli.main()
