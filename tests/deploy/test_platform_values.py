"""The values that platform teams expect of a chart: what each one reaches, and what it leaves alone."""

import json
import re
import shutil

import pytest
import yaml

from tests.deploy.programs import CHART, ROOT, needs, output, render

pytestmark = needs("helm")

WITH_JOB = {"cache": {"claimName": "models"}, "quantize": {"enabled": True}}
KEDA = {"enabled": True, "prometheusUrl": "http://prometheus:9090"}


def pods(**values):
    """The specs of the server's pod and of the Job's."""
    objects = render(**(WITH_JOB | values))
    return [objects[kind]["spec"]["template"]["spec"] for kind in ("Deployment", "Job")]


def test_init_containers_and_variables_reach_the_job_and_sidecars_do_not():
    fetch, sidecar = {"name": "fetch", "image": "rclone"}, {"name": "proxy", "image": "proxy"}
    variables = [{"secretRef": {"name": "storage"}}]
    server, job = pods(initContainers=[fetch], extraContainers=[sidecar], envFrom=variables)
    assert server["initContainers"] == job["initContainers"] == [fetch]
    assert server["containers"][0]["envFrom"] == job["containers"][0]["envFrom"] == variables
    assert server["containers"][1:] == [sidecar] and len(job["containers"]) == 1


def test_another_source_of_the_model_makes_another_quantized_copy():
    served = [
        pods(initContainers=[{"name": "fetch", "args": [bucket]}])[0]["containers"][0]["args"][1] for bucket in "ab"
    ]
    assert served[0] != served[1]


def test_the_job_is_placed_as_the_servers_are_except_where_it_has_its_own_values():
    servers = {"nodeSelector": {"pool": "serve"}, "tolerations": [{"key": "gpu", "operator": "Exists"}]}
    own = {"enabled": True, "nodeSelector": {"size": "large"}, "resources": {"requests": {"memory": "64Gi"}}}
    server, job = pods(**servers, quantize=own)
    assert (server["nodeSelector"], job["nodeSelector"]) == ({"pool": "serve"}, {"size": "large"})
    assert server["tolerations"] == job["tolerations"] == servers["tolerations"]
    assert job["containers"][0]["resources"]["requests"] == {"memory": "64Gi", "nvidia.com/gpu": 1}
    assert server["containers"][0]["resources"]["requests"]["memory"] == "8Gi"
    assert "nodeSelector" not in pods(**servers, quantize={"enabled": True, "nodeSelector": {}})[1]


def test_a_spread_without_a_selector_counts_this_releases_servers():
    spread = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    own = spread | {"labelSelector": {"matchLabels": {"team": "a"}}}
    deployment = render(topologySpreadConstraints=[spread, own])["Deployment"]["spec"]
    expected = [spread | {"labelSelector": deployment["selector"]}, own]
    assert deployment["template"]["spec"]["topologySpreadConstraints"] == expected


def test_common_labels_reach_every_object_and_pod_and_no_selector():
    switches = ("ingress", "networkPolicy", "serviceMonitor", "alerts", "dashboard")
    values = WITH_JOB | {name: {"enabled": True} for name in switches} | {"autoscaling": KEDA}
    plain = render(**values)
    objects = render(**values, commonLabels={"team": "1"}, commonAnnotations={"owner": "a: b"})
    templates = [objects[kind]["spec"]["template"] for kind in ("Deployment", "Job")]
    for each in [*objects.values(), *templates]:
        assert (each["metadata"]["labels"]["team"], each["metadata"]["annotations"]["owner"]) == ("1", "a: b")
    for kind, each in objects.items():
        assert each.get("spec", {}).get("selector") == plain[kind].get("spec", {}).get("selector")
    assert render(**values, enabled=False) == {}


def test_an_ingress_opens_only_the_api_unless_told_otherwise():
    hosts = [{"host": "a.example"}, {"host": "b.example", "paths": [{"path": "/"}]}]
    objects = render(ingress={"enabled": True, "hosts": hosts})
    rules = objects["Ingress"]["spec"]["rules"]
    assert [(rule["host"], rule["http"]["paths"][0]["path"]) for rule in rules] == [
        ("a.example", "/v1"),
        ("b.example", "/"),
    ]
    backend = rules[0]["http"]["paths"][0]["backend"]["service"]
    assert backend == {"name": objects["Service"]["metadata"]["name"], "port": {"name": "http"}}


def test_a_network_policy_admits_the_namespace_and_limits_egress_only_when_asked():
    policy = render(networkPolicy={"enabled": True})["NetworkPolicy"]["spec"]
    assert policy["policyTypes"] == ["Ingress"] and policy["ingress"][0]["from"] == [{"podSelector": {}}]
    assert policy["ingress"][1] == {"from": [{"podSelector": policy["podSelector"]}]}
    closed = render(networkPolicy={"enabled": True, "egress": []})["NetworkPolicy"]["spec"]
    assert closed["policyTypes"] == ["Ingress", "Egress"] and len(closed["egress"]) == 2


def test_keda_signs_in_and_scales_to_zero():
    signed_in = KEDA | {"authenticationRef": {"name": "prometheus"}, "authModes": "bearer"}
    wake = 'sum(rate(requests{host="a: b"}[1m]))'
    objects = render(autoscaling=signed_in | {"minReplicas": 0, "wakeQuery": wake}, serviceMonitor={"enabled": True})
    scaler = objects["ScaledObject"]["spec"]
    assert (scaler["minReplicaCount"], scaler["cooldownPeriod"]) == (0, 600)
    assert wake in [trigger["metadata"]["query"] for trigger in scaler["triggers"]]
    for trigger in scaler["triggers"]:
        assert trigger["authenticationRef"] == {"name": "prometheus"}
        assert (trigger["metadata"]["authModes"], trigger["metadata"]["ignoreNullValues"]) == ("bearer", "true")
    assert objects["ServiceMonitor"]["spec"]["endpoints"][0]["relabelings"][0]["targetLabel"] == "scales_to_zero"


@pytest.mark.parametrize("values", [{"tls": {"secretName": "tls"}}, {"args": ["--ssl-certfile", "/own.pem"]}])
def test_the_probes_speak_https_to_a_server_that_does(values):
    (container,) = render(**values)["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert {container[f"{probe}Probe"]["httpGet"]["scheme"] for probe in ("startup", "readiness", "liveness")} == {
        "HTTPS"
    }


def test_an_umbrella_chart_holds_two_models_and_switches_off_a_third(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/nybble")
    aliases = ("chat", "code", "spare")
    parts = [{"name": "nybble", "version": "*", "alias": name, "condition": f"{name}.enabled"} for name in aliases]
    chart = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": parts}
    values = {
        "global": {"imageRegistry": "registry.example", "imagePullSecrets": ["a", {"name": "b"}], "unrelated": 1},
        "code": {"enabled": True, "image": {"repository": "other.example/nybble", "tag": "1"}},
        "spare": {"enabled": False},
    }
    (tmp_path / "Chart.yaml").write_text(json.dumps(chart))
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    objects = filter(None, yaml.safe_load_all(output("helm", "template", "prod", tmp_path)))
    chat, code = (each for each in objects if each["kind"] == "Deployment")
    assert chat["metadata"]["name"] != code["metadata"]["name"] and chat["spec"]["selector"] != code["spec"]["selector"]
    chat_pod, code_pod = (each["spec"]["template"]["spec"] for each in (chat, code))
    assert chat_pod["containers"][0]["image"].startswith("registry.example/nybble:")
    assert code_pod["containers"][0]["image"] == "other.example/nybble:1"
    assert chat_pod["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]


def test_an_upgrade_that_reuses_older_values_keeps_every_object():
    """--reuse-values leaves out the defaults of newer values, as null does."""
    newer = """enabled global nameOverride fullnameOverride commonLabels commonAnnotations envFrom tls minReadySeconds
        ingress networkPolicy topologySpreadConstraints initContainers extraContainers"""
    scaling = dict.fromkeys(("authenticationRef", "authModes", "wakeQuery", "extraTriggers"))
    assert render(**WITH_JOB, **dict.fromkeys(newer.split()), autoscaling=KEDA | scaling) == render(
        **WITH_JOB, autoscaling=KEDA
    )


def test_the_manuals_values_render():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
    examples = [values for values in map(yaml.safe_load, blocks) if "dependencies" not in values]
    assert {"Ingress", "NetworkPolicy", "ScaledObject"} <= {kind for values in examples for kind in render(**values)}


def test_the_key_file_is_a_flag_which_an_older_image_refuses_and_cannot_ignore():
    server, job = pods(apiKey={"secretName": "keys"})
    assert "--api-key-file=/secrets/api/keys" in server["containers"][0]["args"]
    assert "/secrets/api" not in json.dumps(job)


@pytest.mark.parametrize("args", [["--port", 9000, "--seed", 1], ["--port", 1, "--port=9000", "x"]])
def test_the_service_and_the_policy_follow_a_port_in_args(args):
    objects = render(args=args, networkPolicy={"enabled": True})
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["ports"] == [{"name": "http", "containerPort": 9000}]
    assert objects["NetworkPolicy"]["spec"]["ingress"][0]["ports"] == [{"port": 9000, "protocol": "TCP"}]


def test_an_umbrella_chart_may_leave_its_global_values_null():
    server, _ = pods(**{"global": {"imagePullSecrets": None, "imageRegistry": None}})
    assert "imagePullSecrets" not in server and server["containers"][0]["image"].startswith("nybble:")
