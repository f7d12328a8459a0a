"""The chat page and the API page, in a real browser."""

import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from nybble_server.engine.messages import AdapterInfo
from tests.server.api.scripted import scripted

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="document.title=1"><b>é</b>'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read"]) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        yield page
        assert not faults


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("model"), "qwen3", max_queued_requests=64) as model:
        yield model


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_a_conversation_with_a_key_markup_a_stop_and_a_failure(page, tmp_path):
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: urls.append(request.url))
    answers, alert, idle = page.locator(".assistant p"), page.get_by_role("alert"), page.get_by_text("Send", exact=True)
    with scripted(tmp_path, "qwen3", api_key="secret", served_model_name="<i>m</i>") as model:
        page.goto(model.url)
        expect(page.get_by_label("API key")).to_be_focused()
        send(page, "Too early")
        expect(alert).to_contain_text("API key")
        expect(page.get_by_label("Message")).to_have_value("Too early")
        expect(page.get_by_label("API key")).to_be_focused()
        page.get_by_label("API key").fill("wröng€")
        page.keyboard.press("Enter")
        expect(alert).to_have_text("That key is wrong.")
        page.get_by_label("API key").fill("secret")
        page.get_by_text("Use key").click()
        expect(page.locator("#model")).to_have_text("<i>m</i>")
        expect(page.locator("#memory, #weights, #kv")).to_have_text(["8.0 MB", "5.0 MB", "25.0%"])

        model.say(f"<think>Hm.</think>\n\n{MARKUP}", pause_s=0.003)
        send(page, MARKUP)
        expect(answers).to_have_text([MARKUP])
        expect(idle).to_be_visible()
        expect(page.locator(".user, details")).to_have_text([MARKUP, "ReasoningHm."])
        expect(page.locator("#speed")).to_have_text(re.compile(r"^\d+\.\d tok/s$"))

        model.say("And so on", ending=None)
        page.get_by_label("Temperature").fill("0.75")
        send(page, "More")
        expect(answers.last).to_have_text("And so on")
        assert f"assistant\n{MARKUP}<|end|>" in model.prompt
        assert model.request.params.temperature == 0.75
        page.get_by_text("Stop").click()
        expect(idle).to_be_visible()
        expect(alert).to_be_hidden()

        page.get_by_label("Message").fill("A draft")
        page.reload()
        expect(answers).to_have_text([MARKUP, "And so on"])
        expect(page.locator("#model")).to_have_text("<i>m</i>")
        expect(page.locator("footer small")).to_have_text("You ended this answer early.")
        expect(page.get_by_label("Message")).to_have_value("A draft")
        expect(page.get_by_label("Temperature")).to_have_value("0.75")

        page.get_by_text("New chat").click()
        model.say("Oh", ending="error", pause_s=0.05)
        send(page, "Again")
        expect(alert).to_contain_text("Not <b>finite</b>.")
        assert "More" not in model.prompt and page.locator("img, b, i").count() == 0
        assert not faults and all(url.startswith(model.url) for url in urls)


def test_nothing_typed_is_lost_when_an_answer_is_stopped_before_its_first_token(page, model):
    message = page.get_by_label("Message")
    model.say("", ending=None)
    page.goto(model.url)
    send(page, "First")
    button(page, "Stop").click()
    expect(message).to_have_value("First")

    page.keyboard.press("Enter")
    message.fill("Second")
    button(page, "Stop").click()
    expect(page.locator(".user, footer small")).to_have_text(["First", "There was no answer."])
    expect(message).to_have_value("Second")
    button(page, "New chat").click()
    expect(message).to_have_value("First\n\nSecond")


def test_a_server_that_goes_away_gets_plain_words_a_mark_and_a_retry(page, tmp_path):
    alert = page.get_by_role("alert")
    with scripted(tmp_path, "qwen3", api_key="secret") as model:
        page.goto(model.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.route("**/v1/**", lambda route: route.abort())
        page.keyboard.type("secret\n")
        expect(page.locator("#model")).to_have_text("not available")
        expect(alert).to_be_hidden()  # the key is not called wrong
        send(page, "Hello")
        expect(alert).to_contain_text("cannot be reached")
        page.unroute("**/v1/**")

        model.say("Half of", ending=None)
        button(page, "Retry").click()
        expect(page.locator(".answer")).to_have_text("Half of")
        for connection in list(model.uvicorn.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        expect(alert).to_contain_text("lost before the answer was finished")
        expect(page.locator(".answer, footer small")).to_have_text(["Half of", "This answer was cut off."])

        model.say("All of it")
        button(page, "Retry").click()
        expect(page.locator(".user, .answer, footer")).to_have_text(["Hello", "All of it", "Copy"])
        expect(alert).to_be_hidden()
        assert model.prompt.count("Hello") == 1 and "Half" not in model.prompt


def test_a_full_context_offers_a_new_chat_that_keeps_the_question(page, model):
    long = "q" * 3000
    model.say("Yes")
    page.goto(model.url)
    send(page, long)
    expect(button(page, "Copy answer")).to_be_visible()
    send(page, f"{long}?")
    button(page, "Start a new chat").click()
    expect(page.get_by_label("Message")).to_have_value(f"{long}?")
    expect(page.locator("article")).to_have_count(0)

    send(page, long * 2)
    expect(page.get_by_role("alert")).to_contain_text("This message alone")
    model.say("z" * 200)
    send(page, "q" * 4000)
    expect(page.locator("footer")).to_contain_text("filled the model's context.Start a new chat")


def test_a_double_click_sends_once_and_a_selection_outlasts_the_answer(page, model, monkeypatch):
    may_go_on = threading.Event()
    outputs = model.outputs

    def held_outputs(asked):
        for index, output in enumerate(outputs(asked)):
            if index == len(model.tokenizer.encode("Keep this")):
                may_go_on.wait(120)
            yield output

    monkeypatch.setattr(model, "outputs", held_outputs)
    model.say("Keep this and **more**.\n\n- a\n- b\n\nThe\n\nend")
    page.goto(model.url)
    page.get_by_label("Message").fill("Hello")
    button(page, "Send").dblclick()
    expect(page.locator(".answer")).to_have_text("Keep this")
    page.locator(".answer p").dblclick(position={"x": 8, "y": 10})
    may_go_on.set()
    expect(page.locator(".answer p").last).to_have_text("end")
    expect(page.locator("footer")).to_have_text("Copy")
    assert page.evaluate("getSelection().toString()").strip() == "Keep"


def test_markdown_is_rendered_and_copied_and_loads_nothing(page, model):
    code = 'if a < b:\n    print("<b>é</b>")\n'
    trap = f"{model.url}/trap"
    text = f"1. One\n2. **Two**\n\n```python\n{code}```\n\n![image]({trap}) [run](javascript:alert(1)) <img src={trap}>"
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    model.say(text, pause_s=0.005)
    page.goto(model.url)
    send(page, "**Hello**")
    button(page, "Copy answer").click()
    assert clipboard(page) == text
    expect(page.locator(".answer > p")).to_have_text(f"!image [run](javascript:alert(1)) <img src={trap}>")
    expect(page.locator(".user, ol > li, strong")).to_have_text(["**Hello**", "One", "Two", "Two"])
    button(page, "Copy code").click()
    assert clipboard(page) == code
    assert page.locator("img, b").count() == 0 and page.locator("a").count() == 1 and trap not in urls


def test_an_answer_longer_than_one_request_is_rendered_whole(page, model):
    page.goto(model.url)
    show = """async (text) => {
        const { MarkdownView } = await import("./markdown.js");
        await new MarkdownView(document.querySelector("main")).show(text);
    }"""
    page.evaluate(show, "".join(f"**{number}** {'😀' * 50}\r\n\r\n" for number in range(500)))
    assert page.locator("main strong").all_inner_texts() == [str(number) for number in range(500)]


def test_only_an_allowed_page_of_another_origin_reaches_the_model(page, model, tmp_path):
    post = """(url) => fetch(`${url}/v1/completions`, { method: "POST", body: '{"prompt": "a"}' })
        .then((response) => response.status, () => "blocked")"""
    page.goto(f"{model.url}/livez")  # it has no content security policy
    with scripted(tmp_path, "qwen3") as other:
        assert page.evaluate(post, other.url) == "blocked" and other.request is None
    with scripted(tmp_path, "qwen3", allowed_origins=frozenset([model.url])) as other:
        assert page.evaluate(post, other.url) == 200


def test_the_api_page_loads_from_the_server_alone_and_sends_a_request_with_the_key(page, tmp_path):
    faults, urls = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text) if "Security Policy" in message.text else None)
    page.on("request", lambda request: urls.append(request.url))
    chat = page.locator(".opblock", has_text="/v1/chat/completions")
    reply = chat.locator(".live-responses-table tbody")
    with scripted(tmp_path, "qwen3", api_key="secret") as model:
        model.say(MARKUP)
        page.goto(f"{model.url}/docs/")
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


def test_an_adapter_can_be_chosen(page, tmp_path):
    with scripted(tmp_path, "qwen3") as model:
        model.state.client.adapters.set_adapters([AdapterInfo(name="sql", path="adapters/sql", key="0")])
        model.say("Done.")
        page.goto(model.url)
        page.get_by_label("Model").select_option("sql")
        send(page, "Hello")
        expect(page.get_by_role("log")).to_contain_text("Done.")
        assert model.request.adapter == "sql"
        model.state.client.adapters.set_adapters([])
        expect(button(page, "Send")).to_be_visible()
        send(page, "Again")
        expect(page.get_by_role("alert")).to_contain_text("has been unloaded")
        expect(page.get_by_label("Model")).to_be_hidden()
