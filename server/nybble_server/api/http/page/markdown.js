// Shows a growing text as Markdown. The server renders and sanitizes it, and no other HTML enters the page.
import { call } from "./api.js";

const MAX_BYTES = 32 << 10; // of one request, as in markdown.py
const PAUSE_MS = 80; // between two requests
const PATIENCE_MS = 1000; // with a busy server, after which new text is drawn as it was written

export class MarkdownView {
  #element;
  #text = "";
  #settled = { html: "", length: 0 }; // the start of the text, which is never sent again
  #rendered = { html: "", length: 0 }; // as much of the text as has been rendered
  #isRendering = false;

  constructor(element) {
    this.#element = element;
  }

  // `text` must begin with the one that was shown before.
  async show(text) {
    this.#text = text.replace(/\r\n?/g, "\n");
    if (this.#isRendering) return;
    this.#isRendering = true;
    let shownLength = this.#rendered.length;
    while (shownLength < this.#text.length) {
      shownLength = await this.#render();
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    this.#isRendering = false;
  }

  // Draws the text as it is now, and returns its length. What the server cannot render is drawn as it was written.
  async #render() {
    const text = this.#text;
    const impatience = setInterval(() => this.#draw(this.#text), PATIENCE_MS);
    try {
      let hasSettledMore = true;
      while (hasSettledMore && this.#rendered.length < text.length) hasSettledMore = await this.#renderNextPart(text);
    } catch {
      // The server has gone, which the chat reports. It shows the text again when the server is back.
    }
    clearInterval(impatience);
    this.#draw(text);
    return text.length;
  }

  async #renderNextPart(text) {
    const start = this.#settled.length;
    const { read } = new TextEncoder().encodeInto(text.slice(start), new Uint8Array(MAX_BYTES));
    const part = text.slice(start, start + read);
    const reply = await (await call("markdown", { method: "POST", body: part })).json();
    const settledLines = part.split("\n", reply.num_settled_lines);
    const numSettled = settledLines.reduce((total, line) => total + line.length + 1, 0);
    this.#settled = { html: this.#settled.html + reply.settled, length: start + numSettled };
    this.#rendered = { html: this.#settled.html + reply.rest, length: start + read };
    return numSettled > 0;
  }

  #draw(text) {
    const plainEnd = text.slice(this.#rendered.length);
    const wanted = document.createElement("template");
    wanted.innerHTML = this.#rendered.html;
    for (const block of wanted.content.querySelectorAll("pre")) {
      block.prepend(Object.assign(document.createElement("button"), { className: "copy", textContent: "Copy" }));
      block.firstChild.setAttribute("aria-label", "Copy code");
    }
    if (plainEnd) wanted.content.append(Object.assign(document.createElement("p"), { className: "plain", textContent: plainEnd }));
    patch(this.#element, wanted.content);
  }
}

// Gives `shown` the children of `wanted` by changing only what differs, so that a selection survives.
function patch(shown, wanted) {
  const wantedNodes = [...wanted.childNodes];
  wantedNodes.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(node);
    else if (old.nodeName === "BUTTON" && node.nodeName === "BUTTON") return; // it may be saying "Copied"
    else if (old.nodeType === Node.TEXT_NODE && node.nodeType === Node.TEXT_NODE) patchText(old, node.data);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, node);
    else old.replaceWith(node);
  });
  while (shown.childNodes.length > wantedNodes.length) shown.lastChild.remove();
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let numSame = 0;
  while (numSame < old.length && old[numSame] === text[numSame]) numSame++;
  node.replaceData(numSame, old.length - numSame, text.slice(numSame));
}
