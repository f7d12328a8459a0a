"""The chat page and the API page, in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.api.scripted import scripted

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="document.title=1"><b>é</b>'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")


@pytest.fixture
def page():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_page()
        browser.close()


def test_a_conversation_with_a_key_markup_a_stop_and_a_failure(page, tmp_path):
    def send(text):
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")

    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: urls.append(request.url))
    answers, alert, idle = page.locator(".assistant p"), page.get_by_role("alert"), page.get_by_text("Send", exact=True)
    with scripted(tmp_path, "qwen3", api_key="secret", served_model_name="<i>m</i>") as model:
        page.goto(model.url)
        send("Too early")
        expect(alert).to_contain_text("API key")
        expect(page.get_by_label("Message")).to_have_value("Too early")
        page.get_by_label("API key").fill("secret")
        page.get_by_text("Use key").click()
        expect(page.locator("#model")).to_have_text("<i>m</i>")
        expect(page.locator("#memory, #weights, #kv")).to_have_text(["8.0 MB", "5.0 MB", "25.0%"])

        model.say(f"<think>Hm.</think>\n\n{MARKUP}", pause_s=0.003)
        send(MARKUP)
        expect(answers).to_have_text([MARKUP])
        expect(idle).to_be_visible()
        expect(page.locator(".user, details")).to_have_text([MARKUP, "ReasoningHm."])
        expect(page.locator("#speed")).to_have_text(re.compile(r"^\d+\.\d tok/s$"))

        model.say("And so on", ending=None)
        send("More")
        expect(answers.last).to_have_text("And so on")
        assert f"assistant\n{MARKUP}<|end|>" in model.prompt
        assert model.request.params.temperature == 0.6
        page.get_by_text("Stop").click()
        expect(idle).to_be_visible()
        expect(alert).to_be_hidden()

        page.get_by_text("New chat").click()
        model.say("Oh", ending="error", pause_s=0.05)
        send("Again")
        expect(alert).to_contain_text("Not <b>finite</b>.")
        assert "More" not in model.prompt and page.locator("img, b, i").count() == 0
        assert not faults and all(url.startswith(model.url) for url in urls)


def test_the_api_page_loads_from_the_server_alone_and_sends_a_request_with_the_key(page, tmp_path):
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text) if "Security Policy" in message.text else None)
    page.on("request", lambda request: urls.append(request.url))
    chat = page.locator(".opblock", has_text="/v1/chat/completions")
    reply = chat.locator(".live-responses-table tbody")
    with scripted(tmp_path, "qwen3", api_key="secret") as model:
        model.say(MARKUP)
        page.goto(f"{model.url}/docs")
        chat.locator(".opblock-summary-control").click()
        chat.get_by_role("button", name="Execute").click()
        expect(reply).to_contain_text("invalid_api_key")

        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator("#auth-bearer-value").fill("secret")
        page.keyboard.press("Enter")
        page.locator(".close-modal").click()
        chat.get_by_role("button", name="Execute").click()
        expect(reply).to_contain_text("<b>é</b>")
        assert "user\nHello" in model.prompt
        assert not faults and all(url.startswith((model.url, "data:")) for url in urls)
