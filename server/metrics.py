"""Prometheus metrics, under vLLM's names."""

from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, Metric, generate_latest
from prometheus_client.registry import Collector

from ..configs.retention import PAGE_TOKENS
from ..engine.messages import EngineInfo, Stats

SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    """Totals are plain integers, read when scraped, so counting a token costs next to nothing."""

    info: EngineInfo

    def __init__(self, model: str) -> None:
        self.stats = Stats(*[0] * len(fields(Stats)))
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.finished: dict[str, int] = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._model = model
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.queue_time = self._histogram("request_queue_time", "From arrival to the first step.")
        self.first_token = self._histogram("time_to_first_token", "From arrival to the first token.")
        self.inter_token = self._histogram("inter_token_latency", "Between a choice's tokens.")
        self.end_to_end = self._histogram("e2e_request_latency", "From arrival to a choice's end.")

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(
            f"octavo:{name}_seconds", text, ["model_name"], registry=self._registry, buckets=SECONDS
        ).labels(self._model)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def snapshot(self) -> dict[str, Any]:
        totals = {"prompt_tokens": self.prompt_tokens, "generated_tokens": self.generated_tokens}
        return {"model": self._model, **asdict(self.info), **asdict(self.stats), **totals}

    def collect(self) -> Iterator[Metric]:
        stats, info = self.stats, self.info
        gauges = {
            "num_requests_running": ("Sequences that run.", stats.running),
            "num_requests_waiting": ("Sequences that wait.", stats.waiting),
            "kv_cache_usage_perc": ("Share of pages that sequences hold.", stats.pages_used / info.device_pages),
            "host_cache_usage_perc": ("Share of the host tier in use.", stats.pages_offloaded / (info.host_pages or 1)),
        }
        counters = {
            "prefix_cache_queries": ("Prompt tokens looked up.", stats.queried_tokens),
            "prefix_cache_hits": ("Prompt tokens found.", stats.device_hit_tokens + stats.host_hit_tokens),
            "prompt_tokens": ("Prompt tokens.", self.prompt_tokens),
            "generation_tokens": ("Generated tokens.", self.generated_tokens),
            "num_preemptions": ("Sequences put back in the queue.", stats.preemptions),
            "spec_decode_num_draft_tokens": ("Tokens drafted.", stats.drafted_tokens),
            "spec_decode_num_accepted_tokens": ("Drafted tokens accepted.", stats.accepted_tokens),
        }
        for kind, table in (("gauge", gauges), ("counter", counters)):
            for name, (text, value) in table.items():
                yield self._family(name, kind, text, [({}, value)])

        states = {state: getattr(stats, f"pages_{state}") for state in ("used", "shared", "cached", "offloaded")}
        tiers = {"device": stats.device_hit_tokens, "host": stats.host_hit_tokens}
        ends = self.finished
        for name, kind, text, label, values in (
            ("kv_cache_pages", "gauge", "Pages. The shared are among the used.", "state", states),
            ("prefix_cache_tier_hits", "counter", "Prompt tokens found, by tier.", "tier", tiers),
            ("request_success", "counter", "Choices that have ended.", "finished_reason", ends),
        ):
            yield self._family(name, kind, text, [({label: key}, value) for key, value in values.items()])
        settled = {key: str(value) for key, value in asdict(info).items()}
        settled |= {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(info.device_pages)}  # gateways read these
        yield self._family("cache_config_info", "gauge", "What start-up settled on.", [(settled, 1)])

    def _family(self, name: str, kind: str, text: str, samples: list[tuple[dict[str, str], Any]]) -> Metric:
        family = Metric(f"octavo:{name}", text, kind)
        for labels, value in samples:
            sample = family.name + ("_total" if kind == "counter" else "")
            family.add_sample(sample, {"model_name": self._model, **labels}, value)
        return family
