"""A real Prometheus with our alerts, which fire as soon as their conditions hold."""

import json
from contextlib import suppress

import httpx2
import yaml

from tests.clusters.machines import need_programs
from tests.harness import ROOT, wait_until

_ADDRESS = "127.0.0.1:9090"  # in the site's own network namespace


class Prometheus:
    def __init__(self, site):
        need_programs("prometheus")
        self._site = site
        self._targets = site.folder / "targets.json"

    def __enter__(self):
        folder = self._site.folder
        rules = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())
        for rule in rules["groups"][0]["rules"]:
            rule.pop("for", None)  # tests/report/alerts_test.yml covers the waits
        (folder / "alerts.json").write_text(json.dumps(rules))
        discovery = {"files": [str(self._targets)], "refresh_interval": "1s"}
        config = {
            "global": {"scrape_interval": "3s", "evaluation_interval": "1s"},
            "rule_files": ["alerts.json"],
            "scrape_configs": [{"job_name": "samestep-test", "file_sd_configs": [discovery]}],
        }
        (folder / "prometheus.json").write_text(json.dumps(config))
        flags = ["--config.file=prometheus.json", "--storage.tsdb.path=tsdb", f"--web.listen-address={_ADDRESS}"]
        self._site.start("prometheus", "prometheus", *flags)
        return self

    def __exit__(self, *_):
        self._site.kill("prometheus")

    def scrape(self, pods):
        """At the ports that the pods declare. Debian's build can't ask Kubernetes for them itself."""
        targets = [f"{pod.status.podIP}:{port.containerPort}" for pod in pods for port in pod.spec.containers[0].ports]
        self._targets.write_text(json.dumps([{"targets": targets}]))

    def firing(self):
        with suppress(httpx2.HTTPError):
            answer = httpx2.get(f"http://{_ADDRESS}/api/v1/alerts", trust_env=False).raise_for_status().json()
            return {alert["labels"]["alertname"] for alert in answer["data"]["alerts"] if alert["state"] == "firing"}
        return set()

    def await_alert(self, name):
        """Returns all that fire with it."""
        return wait_until(lambda: name in (firing := self.firing()) and firing, name, every_s=0.5)
