"""The chart and the plain manifests, checked by Helm and by a real API server."""

import json
import os
import shlex

import pytest
import yaml

from nybble_model import __version__
from tests.deploy.programs import CHART, ROOT, free_ports, needs, output, render, run, running
from tests.processes import wait_for

pytestmark = needs("helm")
needs_cluster = needs("etcd", "kube-apiserver", "kubectl", "openssl")

FROM_STORAGE = yaml.safe_load((ROOT / "deploy/helm/from-object-storage.yaml").read_text())
BUILT_IN = {
    "apiKey": {"secretName": "keys"},
    "hubToken": {"secretName": "keys"},
    "cache": {"claimName": "models"},
    "quantize": {"enabled": True},
    "autoscaling": {"enabled": True, "kind": "hpa"},
    "dashboard": {"enabled": True},
    "gpus": 4,
    "revision": "1234567",
    "args": ["--kv-cache-memory-bytes", 8_000_000_000],
    "env": [{"name": "NCCL_DEBUG", "value": "WARN"}],
    "image": {"pullSecrets": ["registry"]},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "podLabels": {"team": "a"},
    "podAnnotations": {"note": "b: c"},
    "volumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "volumeMounts": [{"name": "templates", "mountPath": "/templates"}],
    "commonLabels": {"cost": "1"},
    "envFrom": [{"secretRef": {"name": "more"}}],
    "extraContainers": [FROM_STORAGE["initContainers"][0] | {"name": "sidecar", "volumeMounts": []}],
    "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}],
    "tls": {"secretName": "tls"},
    "ingress": {"enabled": True, "className": "a", "hosts": [{"host": "a.example"}], "tls": [{"secretName": "a"}]},
    "networkPolicy": {"enabled": True, "egress": [{"ports": [{"port": 443}]}]},
}
EVERYTHING = BUILT_IN | {
    "nodes": 2,
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}, "tlsConfig": {"serverName": "a"}},
    "alerts": {"enabled": True},
    "inferencePool": {"enabled": True, "endpointPicker": "picker"},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment in which helm and kubectl reach an API server. It has no controllers and no nodes."""
    folder = tmp_path_factory.mktemp("cluster")
    port, *etcd_ports = free_ports(3)
    client, peer = (f"http://127.0.0.1:{number}" for number in etcd_ports)
    key, token = folder / "key.pem", os.urandom(16).hex()
    output("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    place = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": place}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "config")}
    etcd = f"""etcd --data-dir={folder}/etcd --unsafe-no-fsync --listen-client-urls={client}
        --advertise-client-urls={client} --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
        --initial-cluster=default={peer}"""
    api = f"""kube-apiserver --etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port} --endpoint-reconciler-type=none --cert-dir={folder} --token-auth-file={folder}/tokens.csv
        --authorization-mode=RBAC --service-account-issuer=test --service-account-key-file={key}
        --service-account-signing-key-file={key} --service-cluster-ip-range=10.0.0.0/24"""
    with running(etcd.split(), folder / "etcd.log"), running(api.split(), folder / "api.log") as server:
        restrict = ["kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"]
        wait_for(lambda: server.poll() is not None or run(*restrict, env=env).returncode == 0)
        assert server.poll() is None, (folder / "api.log").read_text()
        wait_for(lambda: run("kubectl", "get", "--raw=/readyz", env=env).returncode == 0)
        yield env
        server.kill()


def dry_run(objects, env):
    """Fails on an unknown field too, and on a pod that the restricted profile would refuse."""
    command = ["kubectl", "apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    return run(*command, input=yaml.safe_dump_all(objects), env=env)


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_helm_lint_passes(values, tmp_path):
    (tmp_path / "values.json").write_text(json.dumps(values))
    assert "0 chart(s) failed" in output("helm", "lint", "--strict", CHART, "--values", tmp_path / "values.json")


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize("name", ["nybble", "two-nodes"])
def test_the_plain_manifests_are_what_their_first_line_renders(name):
    text = (ROOT / f"deploy/kubernetes/{name}.yaml").read_text()
    command = shlex.split(text.partition("\n")[0].partition(": ")[2])
    assert list(yaml.safe_load_all(text)) == list(yaml.safe_load_all(output(*command)))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("replica=2", "replica"),
        ("nodes=0", "nodes"),
        ("model=", "model"),
        ("apiKey.secretName=", "apiKey.secretName is empty"),
        ("apiKey.secretName= ", "apiKey.secretName is empty"),
        ("apiKey.key=hunter2", "is not the key itself"),
        ("args={--ssl_cert_reqs,2}", "kubelet has no client certificate"),
        ("args={--model=a/b}", "Set the value `model`"),
        ("autoscaling.kvUsage=80", "kvUsage"),
        ("gpus=4,pipelineParallelSize=3", "does not divide the 4 ranks"),
        ("quantize.enabled=true", "Set cache.claimName"),
        ("autoscaling.enabled=true", "Set autoscaling.prometheusUrl"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=9", "above maxReplicas"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=0", "Set autoscaling.wakeQuery"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=0,autoscaling.kind=hpa", "need autoscaling.kind=keda"),
        ("autoscaling.enabled=true,autoscaling.authModes=bearer", "Name a TriggerAuthentication"),
        ("nodes=2,minReadySeconds=5", "has no minReadySeconds"),
        ("commonLabels.app\\.kubernetes\\.io/name=a", "commonLabels cannot hold"),
        ("tls.secretName=a,serviceMonitor.enabled=true", "set serviceMonitor.tlsConfig"),
        ("inferencePool.enabled=true", "Set inferencePool.endpointPicker"),
    ],
)
def test_values_that_cannot_work_are_refused(setting, message):
    done = run("helm", "template", "nybble", CHART, "--set", setting)
    assert done.returncode and message in done.stderr


def test_a_server_listens_on_both_stacks_and_may_be_keyless_on_purpose():
    (container,) = render(apiKey={"secretName": None})["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert "--host=::" in container["args"] and "api-key" not in json.dumps(container)


def test_a_group_is_wired_to_its_service_pool_and_autoscaler():
    objects = render(**EVERYTHING)
    group, service = objects["LeaderWorkerSet"], objects["Service"]
    leader, worker = (group["spec"]["leaderWorkerTemplate"][f"{role}Template"] for role in ("leader", "worker"))
    for selector in (service["spec"]["selector"], objects["InferencePool"]["spec"]["selector"]["matchLabels"]):
        pods = (leader, worker, objects["Job"]["spec"]["template"])
        assert [selector.items() <= pod["metadata"]["labels"].items() for pod in pods] == [True, False, False]
    assert objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert objects["ScaledObject"]["spec"]["scaleTargetRef"]["name"] == group["metadata"]["name"]
    assert group["metadata"]["name"] != service["metadata"]["name"] and "replicas" not in group["spec"]
    container, _sidecar = leader["spec"]["containers"]
    assert {"--tensor-parallel-size=4", "--pipeline-parallel-size=2", "8000000000"} <= set(container["args"])
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 4}


@needs_cluster
def test_the_api_server_accepts_every_built_in_object(cluster):
    anyone = {"gpus": 0, "podSecurityContext": dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"))}
    plain = yaml.safe_load_all(
        "\n---\n".join((ROOT / f"deploy/kubernetes/{n}.yaml").read_text() for n in ("nybble", "cache"))
    )
    objects = [*render().values(), *render(**BUILT_IN).values(), *render(**anyone).values(), *filter(None, plain)]
    objects += render(**FROM_STORAGE, minReadySeconds=5000, ingress={"enabled": True}).values()
    # A LeaderWorkerSet's definition is not here, but its pods can be checked as a Deployment's.
    group = render(**EVERYTHING)["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    for pod in (group["leaderTemplate"], group["workerTemplate"]):
        spec = {"selector": {"matchLabels": pod["metadata"]["labels"]}, "template": pod}
        objects.append({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "group"}, "spec": spec})
    done = dry_run(objects, cluster)
    assert done.returncode == 0 and done.stdout.count("(server dry run)") == len(objects), done.stderr

    del objects[-1]["spec"]["template"]["spec"]["securityContext"]
    assert "runAsNonRoot" in dry_run(objects[-1:], cluster).stderr


@needs_cluster
def test_every_upgrade_runs_the_job_and_asks_for_a_gpu_unless_the_same_has_succeeded(cluster):
    release = ["1st.release-with-a-name-as-long-as-helm-lets-names-be", CHART, "--values=-"]
    values = BUILT_IN | {"quantize": {"enabled": True, "args": ["--calibration=/templates/text.txt"]}}

    def kubectl(*arguments, **options):
        output("kubectl", *arguments, env=cluster, **options)

    def job(*command, **changes):
        command = ["helm", *command, "--no-hooks", *release, "--output=json"]
        (hook,) = json.loads(output(*command, input=json.dumps(values | changes), env=cluster))["hooks"]
        return yaml.safe_load(hook["manifest"])

    def upgrade(**changes):
        """Whether the Job asks for a GPU, and whether it writes where the first did."""
        (container,) = job("upgrade", "--dry-run=server", **changes)["spec"]["template"]["spec"]["containers"]
        assert ("--device=cuda" in container["args"]) == ("limits" in container["resources"])
        return "--device=cuda" in container["args"], container["command"] == first_container["command"]

    kubectl("create", "configmap", "templates", "--from-literal=text.txt=One")
    first = job("install")
    (first_container,) = first["spec"]["template"]["spec"]["containers"]
    kubectl("create", "--filename=-", input=json.dumps(first))
    assert upgrade() == (True, True)
    succeeded = '--patch={"status": {"succeeded": 1}}'
    kubectl("patch", "job", first["metadata"]["name"], "--subresource=status", "--type=merge", succeeded)
    assert upgrade(drainSeconds=5) == (False, True)
    assert upgrade(cache={"claimName": "other"}) == (True, True)
    assert upgrade(revision="other") == upgrade(image={"tag": "next"}) == (True, False)
    assert upgrade(volumes=[{"name": "templates", "configMap": {"name": "other"}}]) == (True, False)
    kubectl("patch", "configmap", "templates", '--patch={"data": {"text.txt": "Two"}}')
    assert upgrade() == (True, False)
