"""The manifest's flags, probes and metric names, held against a server."""

from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

MANIFEST = Path(__file__).parents[2] / "docker" / "kubernetes.yaml"


def test_the_probes_and_the_endpoint_picker_find_what_they_read_with_no_key(start):
    deployment, _, picker = yaml.safe_load_all(MANIFEST.read_text())
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    plugins = {plugin["type"]: plugin for plugin in yaml.safe_load(picker["data"]["plugins.yaml"])["plugins"]}
    [specs] = plugins["core-metrics-extractor"]["parameters"]["engineConfigs"]
    with start(*container["args"][1:], OCTAVO_API_KEY="secret") as server:
        assert server.fetch("/v1/models").status == 401
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.fetch(container[probe]["httpGet"]["path"]).status == 200
        exposition = server.fetch("/metrics").body.decode()
    families = {family.name: family for family in text_string_to_metric_families(exposition)}
    for key in ("queuedRequestsSpec", "runningRequestsSpec", "kvUsageSpec", "cacheInfoSpec"):
        assert families[specs[key]].type == "gauge"
    [settled] = families[specs["cacheInfoSpec"]].samples
    assert int(settled.labels["block_size"]) * int(settled.labels["num_gpu_blocks"]) > 0
