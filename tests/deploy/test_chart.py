import json
import tomllib

import kubernetes_validate
import pytest
import yaml

from outbox.relay.config import Config, load_config
from tests.deploy.chart import CHART, EXAMPLES, example, helm, pod_of, render, template
from tests.rig.docs import code_blocks

CUSTOM_GROUPS = ("keda.sh/", "monitoring.coreos.com/")


def toml_of(release):
    return release.find("ConfigMap")["data"]["outbox.toml"]


def selects(selector, pod):
    return selector.items() <= pod["metadata"]["labels"].items()


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_pass_lint_and_the_kubernetes_schemas(name):
    lint = helm("lint", "--strict", CHART, "--values", example(name))
    assert lint.returncode == 0, lint.stdout + lint.stderr
    for item in render(name):
        if not item["apiVersion"].startswith(CUSTOM_GROUPS):
            for version in ("1.27", "1.34"):
                kubernetes_validate.validate(item, version, strict=True)


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_pod_is_restricted_read_only_and_without_a_token(name):
    for pod in render(name).pods:
        spec = pod["spec"]
        assert spec["automountServiceAccountToken"] is False
        assert spec["securityContext"]["runAsNonRoot"]
        assert spec["securityContext"]["runAsUser"] != 0
        assert spec["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert all(v.keys() <= {"name", "emptyDir", "configMap", "secret"} for v in spec["volumes"])
        (container,) = spec["containers"]
        assert container["resources"]["requests"]
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }


def test_the_relay_accepts_the_rendered_configuration(tmp_path, monkeypatch):
    for name in ("KAFKA_PASSWORD", "STRIPE_KEY"):
        monkeypatch.setenv(name, "from-the-secret")
    monkeypatch.setenv("CRM_SECRET", "whsec_" + "QUJD" * 8)
    path = tmp_path / "outbox.toml"
    path.write_text(toml_of(render("secure")))
    config = load_config(path, database_url="postgresql://localhost/shop")
    assert config.destinations.keys() == {"stream", "crm", "payments"}
    assert config.destinations["crm"].retry.max_attempts == 12


def test_values_reach_the_configuration_exactly():
    producer = {
        "queue.buffering.max.kbytes": 2_000_000,
        "linger.ms": 0.5,
        "enable.gapless.guarantee": False,
        "client.id": 'a "b" \\ <c>\n{{ d }} é 😀 %s',
    }
    values = {"config": {"destinations": {"stream": {"producer": producer}}}}
    found = tomllib.loads(toml_of(render(values=values)))["destinations"]["stream"]["producer"]
    assert json.dumps(found, sort_keys=True) == json.dumps(producer, sort_keys=True)


def test_the_values_schema_knows_every_setting_of_the_relay():
    schema = json.loads((CHART / "values.schema.json").read_text())
    settings = {field.alias or name for name, field in Config.model_fields.items()}
    set_by_the_chart = {"database_url", "listen", "shutdown_timeout"}
    assert schema["properties"]["config"]["properties"].keys() == settings - set_by_the_chart


@pytest.mark.parametrize(
    ("base", "values", "complaint"),
    [
        ("kafka", {"replicaCount": 3}, "replicaCount"),
        ("kafka", {"keda": {"enable": True}}, "enable"),
        ("kafka", {"config": {"database_url": "postgresql://u:p@db/shop"}}, "database_url"),
        ("kafka", {"cronJobs": {"report": {"schedule": "@daily"}}}, "command"),
        ("kafka", {"scheduler": {"enabled": True}}, "scheduler.module is empty"),
        ("monitoring", {"replicas": 7}, "keda.maxReplicas"),
        (None, {}, "config.destinations is empty"),
    ],
)
def test_wrong_values_are_refused(base, values, complaint):
    result = template(base, values)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_a_changed_configuration_restarts_the_pods_with_time_to_finish():
    before, after = render(), render(values={"shutdownSeconds": 100})
    old, new = (pod_of(release.find("Deployment")) for release in (before, after))
    assert old["metadata"]["annotations"] != new["metadata"]["annotations"]
    assert tomllib.loads(toml_of(after))["shutdown_timeout"] == "100s"
    assert new["spec"]["terminationGracePeriodSeconds"] == 110


def test_the_migration_needs_nothing_that_a_first_install_lacks():
    release = render("secure")
    job = release.find("Job", "migrate")
    assert job["metadata"]["annotations"]["helm.sh/hook"] == "pre-install,pre-upgrade"
    for name in {item["metadata"]["name"] for item in release}:
        assert name not in json.dumps(pod_of(job)["spec"])
    policy = release.find("NetworkPolicy", "migrate")
    assert int(policy["metadata"]["annotations"]["helm.sh/hook-weight"]) < 0
    assert selects(policy["spec"]["podSelector"]["matchLabels"], pod_of(job))
    url = pod_of(job)["spec"]["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"]
    assert url == {"name": "shop-database", "key": "owner-url"}


def test_the_relays_selectors_match_no_other_pod():
    release = render("jobs", {"podLabels": {"team": "a", "app.kubernetes.io/component": "x"}})
    relay = release.find("Deployment")
    assert relay["spec"]["replicas"] == 2
    for selector in (
        relay["spec"]["selector"]["matchLabels"],
        release.find("Service")["spec"]["selector"],
        release.find("PodDisruptionBudget")["spec"]["selector"]["matchLabels"],
    ):
        assert [pod for pod in release.pods if selects(selector, pod)] == [pod_of(relay)]


def test_keda_alone_sets_the_number_of_replicas():
    release = render("monitoring")
    assert "replicas" not in release.find("Deployment")["spec"]
    assert release.find("ScaledObject")["spec"]["minReplicaCount"] == 2


def test_long_names_stay_valid_and_apart():
    job = {"schedule": "@daily", "command": ["true"]}
    values = {"cronJobs": {"send-invoices-eu": job, "send-invoices-us": job}}
    release = render("jobs", values, release="r" * 53)
    names = [(item["kind"], item["metadata"]["name"]) for item in release]
    assert len(set(names)) == len(names)
    assert max(len(name) for _, name in names) <= 52


def test_the_manuals_values_render():
    blocks = code_blocks("docs/deployment.md", "yaml")
    assert blocks
    for block in blocks:
        assert render(values=yaml.safe_load(block)).find("Deployment")
