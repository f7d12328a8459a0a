"""A real server as a platform team runs it: traced, with a key file, and told apart by its fingerprint."""

import json

import openai
import psutil
import pytest

import nybble
from nybble_model.storage.provenance import read_provenance
from tests.otlp_receiver import grpc_receiver
from tests.processes import serving

KEYS = ("sk-in-the-file", "sk-in-a-variable")


def test_a_server_names_its_checkpoint_and_sends_its_last_spans_at_shutdown(packed, tmp_path):
    (tmp_path / "keys").write_text(KEYS[0])
    env = {"NYBBLE_API_KEY": KEYS[1], "OTEL_BSP_SCHEDULE_DELAY": "600000", "NYBBLE_LOG_FORMAT": "json"}
    fingerprint = read_provenance(packed).fingerprint
    with grpc_receiver() as receiver:
        flags = ("--api-key-file", tmp_path / "keys", "--otlp-traces-endpoint", receiver.address, "--device", "cpu")
        with serving(packed, *flags, env=env) as server:
            first, second = (openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0) for key in KEYS)
            (card,) = first.models.list()
            assert (card.revision, card.fingerprint) == (None, fingerprint)
            assert card.bits_per_weight == pytest.approx(nybble.inspect(packed)["bits_per_weight"], abs=0.005)
            labels = {"revision": "", "fingerprint": fingerprint, "bits_per_weight": f"{card.bits_per_weight:.2f}"}
            assert server.metric("nybble_info", **labels) == 1

            chunks = first.chat.completions.create(
                model=card.id, messages=[{"role": "user", "content": "Hi"}], max_tokens=3, stream=True
            )
            assert {chunk.system_fingerprint for chunk in chunks} == {fingerprint}
            padding = {"user": "u" * 2_000_000}  # so large that a forked process reads it, beside gRPC's threads
            reply = second.completions.create(model=card.id, prompt="a", max_tokens=3, **padding)
            assert reply.system_fingerprint == fingerprint

            for child in psutil.Process(server.process.pid).children(recursive=True):
                if child.status() != psutil.STATUS_ZOMBIE:
                    assert not any(key in str((child.cmdline(), child.environ())) for key in KEYS)
            assert not receiver.spans
            server.process.terminate()
            assert server.process.wait(60) == 0
            log = server.log

    assert not any(key in log for key in KEYS)
    entries = [entry for entry in map(json.loads, log.splitlines()) if entry["message"] == "Request"]
    assert [entry["trace_id"] for entry in entries] == [span.raw.trace_id.hex() for span in receiver.spans]
    assert len(entries) == 2
    assert all(0 <= entry["queue_seconds"] < entry["first_token_seconds"] <= entry["seconds"] for entry in entries)
