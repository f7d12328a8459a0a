"""The isolation benchmark's cases are requests that the server understands."""

import asyncio
import importlib
import json
from pathlib import Path

from tests.server.api.scripted import scripted


def test_at_a_small_share_of_their_limits_the_cases_are_answered(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    isolation = importlib.import_module("isolation")
    with scripted(tmp_path, "qwen3") as model:
        port = int(model.url.rpartition(":")[2])
        size = isolation.Size(share=0.0001, **isolation.describe_model(port))
        assert size.vocab_size == model.ready.vocab_size

        def statuses(case):
            found = set()
            asyncio.run(isolation.send(port, case(size)[0], found))
            return found

        never_end = {"unfinished headers", "unfinished bodies", "tiny chunks", "pipelining"}
        for name in isolation.CASES.keys() - never_end:
            assert statuses(isolation.CASES[name]) == {"200"}, name
        by_route = dict(isolation.cases_from_schema(json.loads(isolation.ask(port, "/openapi.json"))))
        assert {"GET /livez", "each field of /v1/messages", "each field of /tokenize"} <= by_route.keys()
        assert set().union(*(statuses(case) for cases in by_route.values() for case in cases)) == {"200", "400", "404"}
