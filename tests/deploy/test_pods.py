"""The chart's containers as real processes, with the image's environment, and a real Prometheus watching one."""

import contextlib
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.deploy.programs import CHART, ROOT, free_ports, needs, output, render, run, running
from tests.processes import Server, open_stream, request, run_cli, wait_for

pytestmark = needs("helm")

KEY = "from-the-secret"
ALERTS = CHART / "monitoring/alerts.yaml"
ON_LOOPBACK = ["--host=127.0.0.1", "--port=0", "--threads=1"]
STRANGER = ["unshare", "--user", "--map-user=54321", "--map-group=54321"]


def container_process(pod, folder, **injected):
    """The command and environment that a kubelet would start, with each volume as a folder under `folder`."""
    (container,) = pod["spec"]["containers"]
    image = re.search(r"^ENV (HOME=.*)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
    env = dict(pair.split("=") for pair in image.split()) | injected
    env |= {each["name"]: each["value"] for each in container["env"]}
    command = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in container["command"]]
    for name in ("cache", "tmp", "secrets/api"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / "secrets/api/keys").write_text(KEY)

    def mounted(text):
        return re.sub(r"^/cache\b|^/tmp$|(?<==)/secrets\b", lambda found: f"{folder}{found[0]}", text)

    env = {name: mounted(value) for name, value in env.items()}
    env |= {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "TMPDIR": str(folder / "tmp")}
    env |= {name: os.environ[name] for name in ("PYTHONPATH", "OMP_NUM_THREADS") if name in os.environ}
    return [mounted(word) for word in command + container["args"]], env


@pytest.fixture(scope="module")
def pod(tiny, tmp_path_factory):
    """The Job and then the Deployment, as a user with no account and no home where namespaces allow that."""
    folder = tmp_path_factory.mktemp("pod")
    objects = render(
        model=str(tiny),
        gpus=0,
        args=ON_LOOPBACK,
        apiKey={"secretName": "keys"},
        cache={"claimName": "models"},
        quantize={"enabled": True, "args": ["--samples", 0, "--bits", 4.5]},
        env=[{"name": "HOME", "value": os.devnull}],
    )
    prefix = STRANGER if shutil.which("unshare") and run(*STRANGER, "true").returncode == 0 else []
    command, env = container_process(objects["Job"]["spec"]["template"], folder)
    assert [bool(output(*prefix, *command, env=env)) for _ in range(2)] == [True, False]  # the second has no work
    template = objects["Deployment"]["spec"]["template"]
    command, env = container_process(template, folder, NYBBLE_PORT="tcp://10.0.0.1:8000")
    with running([*prefix, *command], folder / "log", env=env) as process:
        server = Server(process, folder / "log")
        server.container = template["spec"]["containers"][0]
        yield server
    assert process.returncode == 0


def test_the_pod_serves_what_the_job_wrote_behind_its_key(pod, tiny):
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert pod.request(pod.container[probe]["httpGet"]["path"])[0] == 200
    assert pod.request("/v1/models")[0] == 401
    client = pod.client.with_options(api_key=KEY)
    assert client.completions.create(model=str(tiny), prompt="Hello", temperature=0).usage.completion_tokens
    assert pod.metric("nybble_info", format="nybble") == 1


def test_the_job_quantizes_unless_the_output_of_these_very_inputs_is_there(tmp_path):
    text, calls = tmp_path / "my text.txt", tmp_path / "calls"
    quantize = {"enabled": True, "args": [f"--calibration={text}"]}
    job = render(cache={"claimName": "models"}, quantize=quantize)["Job"]
    command, env = container_process(job["spec"]["template"], tmp_path)
    served = Path(command[3]) / "nybble.json"
    stand_in = tmp_path / "nybble"  # called as: nybble quantize --output FOLDER ...
    stand_in.write_text(f'#!/bin/sh\necho >> {calls}\nmkdir -p "$3"\ncp "{text}" "$3/nybble.json"\n')
    stand_in.chmod(0o755)

    def run_job():
        output(*command, env=env | {"PATH": f"{tmp_path}:{os.defpath}"})
        return len(calls.read_text()), served.read_text()

    text.write_text("One")
    assert run_job() == run_job() == (1, "One")
    text.write_text("Two")
    assert run_job() == (2, "Two")
    shutil.rmtree(served.parent.resolve())
    assert run_job() == (3, "Two")


def test_a_group_of_two_pods_serves_one_model_and_drains_when_both_are_stopped(tiny, tmp_path):
    group = render(model=str(tiny), gpus=0, nodes=2, args=ON_LOOPBACK)["LeaderWorkerSet"]["spec"]
    (port,), processes = free_ports(1), []
    with contextlib.ExitStack() as stack:
        for index, role in enumerate(("leader", "worker")):
            injected = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": str(index), "LWS_LEADER_ADDRESS": "127.0.0.1"}
            template = group["leaderWorkerTemplate"][f"{role}Template"]
            command, env = container_process(template, tmp_path / role, GLOO_SOCKET_IFNAME="lo", **injected)
            command = [word.replace("--master-port=29500", f"--master-port={port}") for word in command]
            processes.append(stack.enter_context(running(command, tmp_path / f"{role}.log", env=env)))
        server = Server(processes[0], tmp_path / "leader.log")
        assert "pipeline size 2" in server.log
        stream = open_stream(server, 250)
        for process in processes:
            process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        for process in processes:
            process.wait(60)


@needs("prometheus")
def test_every_query_of_the_dashboard_and_the_autoscaler_returns_data(pod, tmp_path):
    labels = {"namespace": "default", "service": "nybble"}  # as a ServiceMonitor adds
    job = {"job_name": "nybble", "static_configs": [{"targets": [f"127.0.0.1:{pod.port}"], "labels": labels}]}
    config = {"global": {"scrape_interval": "250ms"}, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = [f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"]

    def has_data(query):
        with contextlib.suppress(OSError, ValueError, KeyError):  # until it has started
            reply = json.loads(request(f"http://{address}/api/v1/query?{urlencode({'query': query})}")[1])
            return any(series["value"][1] != "NaN" for series in reply["data"]["result"])

    dashboard = json.loads((CHART / "monitoring/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", v["query"])[1] for v in dashboard["templating"]["list"][1:]]
    queries = [re.sub(r"\$\w+", ".*", query.replace("$__rate_interval", "5m")) for query in queries]
    scaling = {"enabled": True, "prometheusUrl": f"http://{address}", "minReplicas": 0, "wakeQuery": "sum(up)"}
    triggers = render(autoscaling=scaling)["ScaledObject"]["spec"]["triggers"]
    # The last counts the pods that are still loading. With `and`, it counts those that have loaded.
    queries += [trigger["metadata"]["query"].replace(" unless ", " and ") for trigger in triggers]
    queries += re.findall(r"\b(?:nybble|process)_\w+", ALERTS.read_text())
    with running(["prometheus", *flags, f"--web.listen-address={address}"], tmp_path / "log"):
        wait_for(lambda: has_data("up == 1"))
        load = ["--concurrency=4", "--requests=16", "--input-len=8", "--prefix-len=32", "--output-len=32"]
        assert run_cli("bench", "--url", pod.url, "--api-key", KEY, *load).returncode == 0
        assert request(f"{pod.url}/v1/completions", b"{}", {"x-api-key": KEY})[0] == 400
        deadline = time.monotonic() + 60
        while (queries := [query for query in queries if not has_data(query)]) and time.monotonic() < deadline:
            time.sleep(0.25)
    assert not queries


@needs("promtool")
def test_promtool_passes_the_metrics_but_for_the_spelling_of_vllms_names(pod):
    lines = pod.request("/metrics")[1].decode().splitlines(keepends=True)
    output("promtool", "check", "metrics", input="".join(line for line in lines if "vllm:" not in line))
    complaints = run("promtool", "check", "metrics", input="".join(lines)).stderr.splitlines()
    assert all(re.match(r"vllm:(\w+ .* contain ':'|iteration_tokens_total )", line) for line in complaints), complaints


@needs("promtool")
def test_each_alert_fires_on_its_fault_and_not_on_a_healthy_server(tmp_path):
    def histogram(name, limit, is_slow):
        counts = {limit: "0x40" if is_slow else "0+60x40", limit * 2: "0+60x40", "+Inf": "0+60x40"}
        return {f'nybble_{name}_seconds_bucket{{le="{bound}"}}': values for bound, values in counts.items()}

    healthy = {
        "nybble_requests_running{}": "3x40",
        "nybble_requests_waiting{}": "1x40",
        "nybble_info{}": "1x40",
        "nybble_api_key_file_ok{}": "1x40",
        "process_start_time_seconds{}": "7x40",
        'nybble_requests_total{finish_reason="stop"}': "0+100x40",
        'nybble_requests_total{finish_reason="error"}': "0x40",
        'nybble_request_refusals_total{status="400"}': "0+5x40",
        "nybble_kv_cache_usage_ratio{}": "0.95x40",
        "nybble_preemptions_total{}": "2x40",
        **histogram("time_to_first_token", 5, False),
        **histogram("inter_token_latency", 0.25, False),
    }
    faults = {
        "NybbleDown": {"nybble_info{}": "1x10 stale"},
        "NybbleRestarting": {"process_start_time_seconds{}": "0+60x40"},
        "NybbleRequestsFailing": {'nybble_requests_total{finish_reason="error"}': "0+5x40"},
        "NybbleKeyFileUnusable": {"nybble_api_key_file_ok{}": "0x40"},
        "NybbleOverloaded": {'nybble_request_refusals_total{status="429"}': "0+5x40"},
        "NybbleQueueLong": {"nybble_requests_waiting{}": "30x40"},
        "NybbleKvCacheFull": {"nybble_preemptions_total{}": "0+2x40"},
        "NybbleFirstTokenSlow": histogram("time_to_first_token", 5, True),
        "NybbleTokensSlow": histogram("inter_token_latency", 0.25, True),
    }
    assert set(faults) == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
    cases = [
        {
            "interval": "1m",
            "input_series": [{"series": series, "values": values} for series, values in (healthy | fault).items()],
            "promql_expr_test": [
                firing | {"exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}] * bool(fault)}
            ],
        }
        for name, fault in [*faults.items(), ("", {})]
    ]
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": cases}))
    output("promtool", "check", "rules", ALERTS)
    assert "SUCCESS" in output("promtool", "test", "rules", tmp_path / "cases.yaml")
