"""The agent benchmark, before a scripted model."""

import importlib

from tests.benchmarks.test_benchmarks import BENCHMARKS
from tests.server.api.scripted import scripted


def test_only_a_loop_that_ends_in_the_right_text_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    agent_tasks = importlib.import_module("agent_tasks")
    with scripted(tmp_path, "qwen3") as model:
        model.say("It is in Ghent.")
        outcomes = agent_tasks.run_all(model.openai, 1)
        assert len(outcomes) == 20
        assert [outcome.task.request for outcome in outcomes if outcome.is_right] == ["Where is the parcel TRK-12?"]

        model.say('<tool_call>{"name": "track_parcel", "arguments": {"tracking_code": "TRK-12"}}</tool_call>')
        shop = agent_tasks.SCENES[0]
        endless = agent_tasks.solve(model.openai, "m", shop, shop.tasks[3])
        assert not endless.is_right and len(endless.calls) == agent_tasks.MAX_TURNS and "Ghent" in model.prompt
