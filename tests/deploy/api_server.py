"""`make test-kubernetes`: Helm against a real API server and controllers, with no kubelet.

The file's name keeps it out of `make test`, since conda-forge builds these servers for x86 only.
"""

import json
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import requests

from outbox.relay.demo.process import Child, reserve_port
from tests.deploy.chart import CHART, EXAMPLES, example, helm, render
from tests.rig import wait_until
from tests.rig.docs import ROOT
from tests.rig.tls import Authority
from tests.rig.tools import tool

CUSTOM_KINDS = {
    "keda.sh/v1alpha1": ["ScaledObject", "TriggerAuthentication"],
    "monitoring.coreos.com/v1": ["ServiceMonitor", "PrometheusRule"],
}
RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}


class Cluster:
    def __init__(self, folder):
        self.certificate = Authority(folder / "tls").issue()
        self.port, self.token = reserve_port(), secrets.token_hex()
        self.url = f"https://127.0.0.1:{self.port}"
        self.kubeconfig = folder / "kubeconfig"
        server = {"server": self.url, "certificate-authority": str(self.certificate.ca)}
        settings = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(settings))

    def call(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self.token}"}
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        options = {"json": body, "headers": headers, "verify": self.certificate.ca, "timeout": 30}
        return requests.request(method, self.url + path, **options)

    def ready(self):
        with suppress(requests.ConnectionError):
            return self.call("GET", "/readyz").ok

    def create_restricted_namespace(self, name):
        body = {"metadata": {"name": name, "labels": RESTRICTED}}
        self.call("POST", "/api/v1/namespaces", body).raise_for_status()
        wait_until(lambda: self.call("GET", f"/api/v1/namespaces/{name}/serviceaccounts/default"))

    def pods(self, namespace, component):
        selector = f"labelSelector=app.kubernetes.io/component={component}"
        return self.call("GET", f"/api/v1/namespaces/{namespace}/pods?{selector}").json()["items"]

    def define(self, api_version, kind):
        """Make the kind known, with no schema: the operators' own definitions are not at hand."""
        group, version = api_version.split("/")
        plural = f"{kind.lower()}s"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
        }
        body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self.call("POST", path, body).raise_for_status()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    cluster = Cluster(folder)
    key, cert = cluster.certificate.key, cluster.certificate.cert
    (folder / "tokens").write_text(f"{cluster.token},test,test,system:masters\n")
    etcd, peers = (f"http://127.0.0.1:{reserve_port()}" for _ in range(2))
    with ExitStack() as running:

        def start(program, **flags):
            options = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
            running.callback(Child([program, *options], folder / f"{program.name}.log").kill)

        start(
            tool("etcd"),
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        start(
            tool("kube-apiserver"),
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=cluster.port,
            tls_cert_file=cert,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer=cluster.url,
            service_account_key_file=cert,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.0.0.0/24",
        )
        wait_until(cluster.ready, 120, interval=0.5)
        start(
            tool("kube-apiserver").with_name("kube-controller-manager"),
            kubeconfig=cluster.kubeconfig,
            controllers="deployment,replicaset,job,serviceaccount,garbagecollector",
            leader_elect="false",
            secure_port=0,
        )
        for api_version, kinds in CUSTOM_KINDS.items():
            for kind in kinds:
                cluster.define(api_version, kind)
        yield cluster


def release_to(cluster, name, *arguments):
    """Install or upgrade, and report the migration's pod as finished once it has been admitted."""
    command = ["upgrade", "--install", "shop", CHART, "--namespace", name, "--timeout", "90s"]
    command += ["--values", example(name), *arguments]
    known = {pod["metadata"]["name"] for pod in cluster.pods(name, "migrate")}
    relays_before = len(cluster.pods(name, "relay"))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(helm, *command, kubeconfig=cluster.kubeconfig)

        def new_migrations():
            assert not running.done(), running.result().stderr
            return {pod["metadata"]["name"] for pod in cluster.pods(name, "migrate")} - known

        (pod,) = wait_until(new_migrations, 90, interval=0.2)
        assert len(cluster.pods(name, "relay")) == relays_before
        path = f"/api/v1/namespaces/{name}/pods/{pod}/status"
        cluster.call("PATCH", path, {"status": {"phase": "Succeeded"}}).raise_for_status()
        result = running.result()
    assert result.returncode == 0, result.stderr
    assert "PodSecurity" not in result.stderr


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_install_and_upgrade_in_a_restricted_namespace(cluster, name):
    def checksums():
        pods = cluster.pods(name, "relay")
        return [pod["metadata"]["annotations"]["checksum/config"] for pod in pods]

    cluster.create_restricted_namespace(name)
    release_to(cluster, name)
    replicas = render(name).find("Deployment")["spec"].get("replicas", 1)
    wait_until(checksums, matches=lambda found: len(found) == replicas)
    release_to(cluster, name, "--set", "config.retention=3d")
    wait_until(checksums, matches=lambda found: len(set(found)) == 2)


def test_the_namespace_refuses_a_pod_that_is_not_restricted(cluster):
    cluster.create_restricted_namespace("control")
    pod = render(values={"securityContext": {"allowPrivilegeEscalation": True}}).pods[0]
    pod["metadata"]["name"] = "unrestricted"
    response = cluster.call("POST", "/api/v1/namespaces/control/pods", pod)
    assert response.status_code == 403
    assert "PodSecurity" in response.text


def test_compose_accepts_the_compose_file():
    command = [tool("docker-compose"), "--file", ROOT / "compose.yaml", "config", "--quiet"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
