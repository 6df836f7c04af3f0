"""The bf16 comparison passes on sound kernels, and names what a planted fault spoils."""

from gpu_check import agreement
from octavo.engine.device import Device
from octavo.engine.runner import Runner
from octavo.kernels.cpu.backend import CpuBackend

SIZES = agreement.TOY._replace(prompts=(40,))


class CpuWithGraphs(Device):
    has_graphs = True


def problems(name, folder, device=None):
    return "\n".join(agreement.check(name, folder, device or Device(), SIZES)["problems"])


def test_sound_kernels_pass_through_graphs(tmp_path):
    assert problems("DeepSeek-V2-Lite", tmp_path, CpuWithGraphs()) == ""


def test_graphs_that_are_never_replayed_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(Runner, "capture", lambda *arguments: None)
    assert "no mixed step was replayed" in problems("Llama-3.1-8B", tmp_path, CpuWithGraphs())


def test_one_wrong_token_fails(tmp_path, monkeypatch):
    def attend(*arguments, inner=CpuBackend.attend):
        out = inner(*arguments)
        if len(out) == SIZES.prompts[0]:
            out[-2] = 0
        return out

    monkeypatch.setattr(CpuBackend, "attend", attend)
    assert "worst token" in problems("Llama-3.1-8B", tmp_path)


def test_a_lost_expert_fails(tmp_path, monkeypatch):
    def route(*arguments, inner=CpuBackend.route):
        picks, weights = inner(*arguments)
        return picks, weights * (weights < weights.amax(1, keepdim=True))

    monkeypatch.setattr(CpuBackend, "route", route)
    assert "median of later tokens" in problems("DeepSeek-V2-Lite", tmp_path)


def test_a_wrong_choice_fails(tmp_path, monkeypatch):
    sample = CpuBackend.sample
    monkeypatch.setattr(CpuBackend, "sample", lambda self, logits, draws: sample(self, logits.roll(1, 1), draws))
    assert problems("DeepSeek-V2-Lite", tmp_path).startswith("worst greedy choice")
