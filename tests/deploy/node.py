"""Runs rendered pods as processes, as a kubelet would run them in containers."""

import re
from itertools import count

from outbox.relay.demo.process import Scratch
from tests.deploy.chart import pod_of
from tests.rig.relays import Relay
from tests.telemetry.clients import get


class Pod(Relay):
    def probe(self, name):
        """Make the request of the container's `name`Probe, and return whether it passed."""
        assert self.running, self.log
        request = self.container[f"{name}Probe"]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        return get(f"http://{self.ip}:{ports[request['port']]}{request['path']}")[0] == 200

    def delete(self):
        return self.term(self.spec["terminationGracePeriodSeconds"])


class Node:
    """Gives each pod a loopback address of its own, and its volumes under a folder of its own."""

    def __init__(self, image, secrets):
        self._image = image
        self._secrets = secrets
        self._scratch = Scratch("node")
        self._scratch.path.chmod(0o755)
        self._numbers = count(2)
        self.pods = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in self.pods:
            pod.kill()
            print(f"--- {pod.container['name']} at {pod.ip}\n{pod.log[-3000:]}")
        self._scratch.close()

    def start(self, release, workload, job_name=None):
        spec = pod_of(workload)["spec"]
        (container,) = spec["containers"]
        ip = f"127.0.0.{next(self._numbers)}"
        root = self._scratch.path / ip
        self._mount(release, spec, root)
        fields = {"status.podIP": ip, "metadata.labels['batch.kubernetes.io/job-name']": job_name}
        mounted = "|".join(re.escape(mount["mountPath"]) for mount in container["volumeMounts"])
        variables = {
            name: re.sub(rf"^(?={mounted})(?!/tmp/)", str(root), value)
            for name, value in self._variables(container, fields)
        }
        identity = {}
        if self._image.may_switch_user:
            context = spec["securityContext"]
            identity = {"user": context["runAsUser"], "group": context["runAsGroup"]}
            identity["extra_groups"] = [context["fsGroup"]]
        assert container["command"] == self._image.entrypoint
        pod = Pod(
            container["command"] + container["args"],
            root.with_name(f"{ip}.log"),
            env=self._image.environment | {"TMPDIR": str(root / "tmp")} | variables,
            cwd=root,
            **identity,
        )
        pod.ip, pod.spec, pod.container = ip, spec, container
        self.pods.append(pod)
        return pod

    def _mount(self, release, spec, root):
        maps = {i["metadata"]["name"]: i["data"] for i in release if i["kind"] == "ConfigMap"}
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in spec["containers"][0]["volumeMounts"]:
            folder, volume = root / mount["mountPath"].lstrip("/"), volumes[mount["name"]]
            folder.mkdir(parents=True)
            if "emptyDir" in volume:
                folder.chmod(0o777)
            else:
                for name, text in maps[volume["configMap"]["name"]].items():
                    (folder / name).write_text(text)

    def _variables(self, container, fields):
        for source in container.get("envFrom", []):
            yield from self._secrets[source["secretRef"]["name"]].items()
        for variable in container["env"]:
            match variable:
                case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                    yield variable["name"], self._secrets[secret][key]
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    yield variable["name"], fields[path]
                case _:
                    yield variable["name"], variable["value"]
