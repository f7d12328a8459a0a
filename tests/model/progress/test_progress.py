"""Stages, their estimates and their displays."""

import io
import logging
import os
import re
import sys
import time

import nbclient
import nbformat
import pytest

import nybble
from nybble_model.progress import displays, reporting, reporting_to, say, stage, tracked
from nybble_model.progress.downloads import byte_counter
from nybble_model.storage.content import ModelContent
from tests.processes import wait_for


class Recorder:
    def __init__(self):
        self.statuses, self.lines = [], []

    def show(self, status):
        self.statuses.append(status)

    def say(self, line):
        self.lines.append(line)

    @property
    def now(self):
        return self.statuses[-1].describe()


@pytest.fixture
def recorder():
    with reporting_to(recorder := Recorder(), "Job"):
        yield recorder


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now_s = 0

    for module in ("stages", "status"):
        monkeypatch.setattr(f"nybble_model.progress.{module}.time", Clock)
    Clock.monotonic = lambda: Clock.now_s
    return Clock


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(displays, "LOG_INTERVAL_S", 0.02)
    monkeypatch.setattr(displays, "_REDRAW_INTERVAL_S", 0.01)


def test_the_time_left_follows_typical_steps_and_a_stall_does_not_run_it_down(clock, recorder):
    with stage("Layers", 5) as layers:
        clock.now_s = 100
        layers.advance(is_typical=False)
        assert recorder.now == "Layers: 1 of 5, 0:01:40 so far"
        clock.now_s = 110
        layers.advance()
        assert recorder.now == "Layers: 2 of 5, 0:00:30 left"
        clock.now_s = 114
        assert recorder.now == "Layers: 2 of 5, 0:00:26 left"
        clock.now_s = 1000
        with stage("Inner"):
            assert recorder.now == "Layers: 2 of 5, 0:00:20 left > Inner: 0:00:00 so far"
            assert recorder.statuses[-1].main_stage.name == "Layers"
    assert recorder.now == "Job: 0:16:40 so far"


def test_a_loop_that_fails_ends_its_stage(recorder):
    with pytest.raises(KeyError):
        for _ in tracked("Loop", [1, 2]):
            raise KeyError
    assert recorder.now.startswith("Job")


def test_bytes_that_are_received_and_then_written_count_once(clock, recorder):
    with stage("Download", 4_000_000_000, "bytes") as download:
        first, second = byte_counter(download)(total=1), byte_counter(download)(total=1)
        clock.now_s = 10
        first.update_transfer(600_000_000)
        first.update(500_000_000)
        second.update(400_000_000)
        assert recorder.now == "Download: 1.00 GB of 4.00 GB, 0:00:30 left"


def test_hashing_counts_the_bytes_of_the_weights(tiny_copy, recorder):
    assert ModelContent(tiny_copy).digest
    assert recorder.statuses[0].stages[0].total == (tiny_copy / "model.safetensors").stat().st_size
    assert recorder.statuses[1].stages[0].name == "Job"  # all of it was counted before the stage closed


def test_code_that_reports_nothing_is_not_silent(quick_heartbeat, caplog):
    caplog.set_level(logging.INFO, "nybble_model")
    with reporting("Job"):
        wait_for(lambda: caplog.text.count("Job: 0:00:") >= 2)
        with reporting("Inner job"), stage("Stuck", 3):
            wait_for(lambda: "Stuck: 0 of 3" in caplog.text)
    num_lines = len(caplog.messages)
    time.sleep(0.05)
    assert len(caplog.messages) == num_lines


def test_all_that_a_quiet_job_calls_is_quiet(quick_heartbeat, tiny, capfd, caplog):
    caplog.set_level(logging.INFO, displays.log.name)
    capfd.readouterr()
    nybble.LLM(tiny, bits=5, progress=False).close()
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.name == displays.log.name]


def test_a_first_start_names_each_of_its_stages(tiny, recorder):
    nybble.LLM(tiny, bits=6).close()
    names = {each.name for status in recorder.statuses for each in status.stages}
    assert names >= {"Hashing the weights", "Checking the weights", "Estimating sensitivities", "Quantizing"}
    assert names >= {"Verifying checksums", "Loading the layers", "Warming up", "Replaying the probe"}


def test_a_terminal_has_a_bar_below_its_lines_and_the_log(quick_heartbeat, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    handler = logging.StreamHandler(terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "100"})
    monkeypatch.setattr(logging.getLogger("nybble_model"), "handlers", [handler])
    with reporting("Job"), stage("[b]Layers", 2) as layers:
        layers.advance()
        wait_for(lambda: "[b]Layers: 1 of 2" in terminal.getvalue())
        say("[red] event")
        displays.log.warning("A warning.")
    erased_line = re.escape("\x1b[2K")
    assert re.search(rf"{erased_line}\[red\] event\n.*{erased_line}A warning.\n", terminal.getvalue(), re.DOTALL)
    assert handler.stream is terminal and sys.stderr is terminal


def test_a_notebook_has_one_output_that_is_updated_without_widgets():
    code = """
import sys, time
sys.modules["ipywidgets"] = None
from nybble_model.progress import displays, reporting, say, tracked
displays._REDRAW_INTERVAL_S = 0.01
with reporting("Job"):
    for layer in tracked("<b>Layers", range(30)):
        say(f"<i>{layer}")
        time.sleep(0.01)
"""
    failing = "with reporting('Failing'): 1 / 0"
    quiet = "with reporting('Quiet', quiet=True), reporting('Inner'): say('Event')"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in (code, failing, quiet)])
    updates = []

    class Client(nbclient.NotebookClient):
        def process_message(self, msg, *rest):
            if msg["msg_type"] == "update_display_data":
                updates.append(msg["content"]["data"]["text/html"])
            return super().process_message(msg, *rest)

    Client(notebook, allow_errors=True).execute()
    (done,), (stopped, error), nothing = (cell.outputs for cell in notebook.cells)
    assert done.data["text/plain"].startswith("Job: done in") and not nothing
    assert stopped.data["text/plain"].startswith("Failing: stopped after") and error.ename == "ZeroDivisionError"
    assert any(
        re.search(r'<progress value="0\.\d+">.*&lt;b&gt;Layers: \d+ of 30, .* left.*&lt;i', each) for each in updates
    )
