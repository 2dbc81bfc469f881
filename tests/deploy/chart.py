"""The chart, as real Helm renders it."""

import json
import os
import subprocess
from functools import cache

import yaml

from tests.rig.docs import ROOT
from tests.rig.tools import tool

CHART = ROOT / "charts" / "outbox-relay"
EXAMPLES = sorted(path.name.removesuffix("-values.yaml") for path in CHART.glob("ci/*-values.yaml"))


def example(name):
    return CHART / "ci" / f"{name}-values.yaml"


def helm(*arguments, input="", kubeconfig=os.devnull):
    """Run Helm, out of reach of the developer's own clusters."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("HELM_")}
    return subprocess.run(
        [tool("helm"), *arguments],
        env=inherited | {"KUBECONFIG": str(kubeconfig)},
        input=input,
        capture_output=True,
        text=True,
        timeout=120,
    )


def template(base, values, release="shop"):
    """Run `helm template` on the example `base`, if any, with `values` over it."""
    files = [*(["--values", example(base)] if base else []), "--values", "-"]
    text = yaml.safe_dump(values)
    return helm("template", release, CHART, "--namespace", "shop", *files, input=text)


class Release(list):
    def find(self, kind, component="relay"):
        """Return the one object of this kind and component."""
        (found,) = (
            item
            for item in self
            if item["kind"] == kind
            and item["metadata"]["labels"]["app.kubernetes.io/component"] == component
        )
        return found

    @property
    def pods(self):
        kinds = ("Deployment", "Job", "CronJob")
        return [pod_of(item) for item in self if item["kind"] in kinds]


def pod_of(workload):
    return workload["spec"].get("jobTemplate", workload)["spec"]["template"]


def render(base="kafka", values=None, release="shop"):
    return Release(filter(None, yaml.safe_load_all(_text(base, json.dumps(values or {}), release))))


@cache
def _text(base, values, release):
    result = template(base, json.loads(values), release)
    assert result.returncode == 0, result.stderr
    return result.stdout


def alert_rules(values=None):
    return render("monitoring", values).find("PrometheusRule")["spec"]


def panel_queries():
    text = render("monitoring").find("ConfigMap", "dashboard")["data"]["outbox-relay.json"]
    return [target["expr"] for panel in json.loads(text)["panels"] for target in panel["targets"]]
