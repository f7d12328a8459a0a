"""What the log, the 503 and the chat page say while the engine starts."""

import logging
import threading
import time
import urllib.error
import urllib.request

import openai
import pytest
from playwright.sync_api import expect, sync_playwright

from nybble_model.progress import displays, reporting_to, stage
from nybble_server.engine_process import _LinkDisplay
from tests.processes import wait_for
from tests.server.api import scripted as scripts
from tests.server.api.http.test_page import CHROMIUM


@pytest.fixture
def starting(tmp_path, monkeypatch):
    """A server whose engine is in the middle of a download, with more than a minute to go, until it is released."""
    released = threading.Event()
    play = scripts.Scripted.play

    def download_first(model, link, folder):
        with reporting_to(_LinkDisplay(link), "Starting"), stage("Downloading", 3_000_000_000, "bytes") as download:
            time.sleep(0.05)
            download.advance(1_000_000)
            released.wait()
        play(model, link, folder)

    monkeypatch.setattr(displays, "LOG_INTERVAL_S", 0.1)
    monkeypatch.setattr(scripts.Scripted, "play", download_first)
    monkeypatch.setattr(scripts, "wait_for", lambda _: None)  # for it to be ready
    with scripts.scripted(tmp_path, "qwen3", log_format="json") as model:
        model.release = released.set
        wait_for(lambda: "1.0 MB" in readiness(model)[2])
        yield model
        released.set()
        wait_for(lambda: readiness(model)[0] == 200)


def readiness(model):
    try:
        reply = urllib.request.urlopen(f"{model.url}/readyz")
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.headers["Retry-After"], reply.read().decode()


def test_the_503_and_the_log_give_the_stage_and_the_time_left(starting, caplog):
    progress = r"Downloading: 1\.0 MB of 3\.00 GB, \d+:\d\d:\d\d left"
    caplog.set_level(logging.INFO, "nybble_server")
    assert readiness(starting)[:2] == (503, "30")
    client = openai.OpenAI(base_url=f"{starting.url}/v1", api_key="unused", max_retries=0)
    with pytest.raises(openai.InternalServerError, match=progress) as refusal:
        client.completions.create(model="m", prompt="a")
    assert refusal.value.code == "loading"
    wait_for(lambda: caplog.text.count("Downloading: 1.0 MB of 3.00 GB") >= 2)  # though the engine says nothing new
    fields = next(record.fields for record in caplog.records if "1.0 MB" in record.getMessage())
    assert fields.pop("left_s") > 60
    assert fields == {"stage": "Downloading", "done": 1_000_000, "total": 3_000_000_000, "unit": "bytes"}


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
def test_the_chat_page_shows_them_until_the_server_is_ready_and_keeps_an_early_message(starting):
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        page = browser.new_page()
        page.goto(starting.url)
        status, message = page.get_by_role("status"), page.get_by_label("Message")
        expect(status).to_contain_text("Downloading: 1.0 MB of 3.00 GB", timeout=60_000)
        assert status.inner_text().endswith(" left.")
        message.fill("Too early")
        with page.expect_response("**/chat/completions"):
            page.keyboard.press("Enter")
        expect(message).to_have_value("Too early", timeout=60_000)
        starting.release()
        expect(status).to_be_hidden(timeout=60_000)
