// One question with its answer. Whatever was typed or generated goes in as text, or through MarkdownView.
import { MarkdownView } from "./markdown.js";

// What is said under an answer that is not whole, by the way in which it ended.
const MARKS = {
  stopped: "You ended this answer early.",
  failed: "This answer was cut off.",
  length: "The answer reached its limit of tokens.",
  full: "The answer was cut off, because the chat has filled the model's context.",
};
const MARKS_OF_NO_ANSWER = { full: "This chat has filled the model's context." };

function add(parent, tag, className = "", textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
}

export class Turn {
  #articles;
  #reasoning;
  #answer;
  #markdown;
  #footer;

  // `ending` is null while the answer is being written, and then "done" or a key of MARKS.
  constructor(parent, { question, answer = "", reasoning = "", ending = null }) {
    Object.assign(this, { question, answer: "", reasoning: "", ending });
    this.#articles = [add(parent, "article", "user", question), add(parent, "article", "assistant")];
    this.#reasoning = Object.assign(add(this.#articles[1], "details"), { hidden: true, open: true });
    this.#answer = add(this.#articles[1], "div", "answer");
    this.#footer = add(this.#articles[1], "footer");
    this.clearAnswer();
    this.append(answer, reasoning);
    this.end(ending);
  }

  get hasBegun() {
    return Boolean(this.answer || this.reasoning);
  }

  clearAnswer() {
    this.answer = this.reasoning = "";
    this.#reasoning.hidden = true;
    this.#reasoning.replaceChildren();
    add(this.#reasoning, "summary", "", "Reasoning");
    const empty = this.#answer.cloneNode(); // a request of the old view may still be under way
    this.#answer.replaceWith(empty);
    this.#answer = empty;
    this.#markdown = new MarkdownView(empty);
  }

  append(content, reasoning) {
    if (reasoning) {
      this.reasoning += reasoning;
      this.#reasoning.hidden = false;
      this.#reasoning.append(reasoning);
    }
    if (content) this.answer = (this.answer + content).trimStart();
    this.draw();
  }

  draw() {
    this.#markdown.show(this.answer);
  }

  // Shows how the answer ended. The chat handles the buttons' clicks.
  end(ending) {
    this.ending = ending;
    this.#articles[1].ariaBusy = String(ending === null);
    this.#footer.replaceChildren();
    if (ending === null) return;
    const mark = this.answer ? MARKS[ending] : (MARKS_OF_NO_ANSWER[ending] ?? "There was no answer.");
    if (mark) add(this.#footer, "small", "", mark);
    if (ending === "full") add(this.#footer, "button", "restart", "Start a new chat");
    else if (mark) add(this.#footer, "button", "retry", "Retry");
    if (this.answer) add(this.#footer, "button", "copy", "Copy").ariaLabel = "Copy answer";
  }

  contains(node) {
    return this.#articles[1].contains(node);
  }

  remove() {
    for (const article of this.#articles) article.remove();
  }
}
