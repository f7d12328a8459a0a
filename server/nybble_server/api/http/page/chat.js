// The conversation, the forms and the connection to the server.
import { call, streamChat, useKey } from "./api.js";
import { showMemory, startTiming } from "./gauges.js";
import { Turn } from "./turn.js";

const STORAGE_NAME = `nybble ${location.pathname}`; // a proxy may put several servers on one origin
const DOUBLE_CLICK_MS = 500;

const $ = (id) => document.getElementById(id);
const turns = [];
let apiKey = "";
let model = null; // the server's description of it, or null until the server is ready
let adapter = ""; // the LoRA adapter that answers, if any
let isTyping = false; // a message, whose next letters must not land in the key's field
let running = null; // the AbortController of the answer that is being written

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

// The server's word on its start, without the advice to programs that ends it. Null when it is not starting.
function showProgress(message) {
  $("progress").textContent = message?.split(" Try again")[0] ?? "";
  $("progress").hidden = !message;
}

// The tab's own storage outlives a reload. No other tab sees the key, and it goes when the tab is closed.
function save() {
  const state = { turns, apiKey, adapter, draft: $("message").value, temperature: $("temperature").value };
  try {
    sessionStorage.setItem(STORAGE_NAME, JSON.stringify(state));
  } catch {
    showError("The browser will not store this chat, so a reload would lose it.");
  }
}

function restore() {
  let state = null;
  try {
    state = JSON.parse(sessionStorage.getItem(STORAGE_NAME));
  } catch {
    // Storage is turned off, which `save` reports.
  }
  if (!state) return;
  apiKey = state.apiKey;
  useKey(apiKey);
  adapter = state.adapter ?? "";
  $("message").value = state.draft;
  $("temperature").value = state.temperature;
  for (const turn of state.turns) turns.push(new Turn($("turns"), { ...turn, ending: turn.ending ?? "failed" }));
}

// The history up to the last question. Questions that got no answer are left out.
function messages() {
  const answered = turns.slice(0, -1).filter((turn) => turn.answer);
  const history = answered.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.answer },
  ]);
  return [...history, { role: "user", content: turns.at(-1).question }];
}

// Streams the last turn's answer, and returns how it ended.
async function writeAnswer(turn, signal) {
  const temperature = $("temperature").value === "" ? null : Number($("temperature").value);
  const showSpeed = startTiming();
  let isFirstToken = true;
  let ending = "done";
  for await (const { choices, usage } of streamChat({ model: adapter || null, messages: messages(), temperature }, signal)) {
    if (!choices.length || !usage?.completion_tokens) continue;
    if (isFirstToken) turn.clearAnswer(); // a retry that fails at once keeps what the last try gave
    isFirstToken = false;
    turn.append(choices[0].delta.content, choices[0].delta.reasoning);
    showSpeed(usage.completion_tokens);
    if (choices[0].finish_reason === "length") ending = usage.total_tokens >= model?.max_model_len ? "full" : "length";
  }
  return ending;
}

async function answer(turn) {
  running = new AbortController();
  showError("");
  showButton("stop", "send");
  turn.end(null);
  save();
  $("turns").scrollTop = $("turns").scrollHeight;
  try {
    turn.end(await writeAnswer(turn, running.signal));
  } catch (error) {
    if (turns.includes(turn)) handleFailure(turn, error); // or else a new chat has begun
  }
  running = null;
  showButton("send", "stop");
  save();
}

function handleFailure(turn, error) {
  if (error.name === "AbortError") {
    turn.end("stopped");
    takeBack(turn);
  } else if (error.status === 401) {
    turn.end("failed");
    takeBack(turn);
    askForKey();
    showError("This server needs its API key.");
  } else if (error.code === "loading") {
    turn.end("failed");
    takeBack(turn);
    model = null; // `connect` goes on showing the stage
    showProgress(error.message);
  } else if (error.code === "model_not_found") {
    turn.end("failed");
    takeBack(turn);
    showError("That adapter has been unloaded.");
    connect();
  } else if (error.code !== "context_length_exceeded") {
    turn.end("failed");
    showError(error.message);
  } else if (messages().length > 1) {
    turn.end("full");
  } else {
    turn.end("failed");
    takeBack(turn);
    showError("This message alone is longer than the model's context. Try a shorter one.");
  }
}

// Returns an unanswered question to the message box, unless a new draft is there.
function takeBack(turn) {
  if (turn.hasBegun || $("message").value) return;
  $("message").value = turn.question;
  turns.pop().remove();
}

// Send and Stop share a place, so each ignores the second half of a double click on the other.
function showButton(shownId, hiddenId) {
  if (document.activeElement === $(hiddenId) && getSelection().isCollapsed) $("message").focus();
  $(hiddenId).hidden = true;
  $(shownId).hidden = false;
  if (shownId !== "stop") return;
  $("stop").disabled = true;
  setTimeout(() => ($("stop").disabled = false), DOUBLE_CLICK_MS);
}

function startNewChat() {
  running?.abort();
  const last = turns.at(-1);
  if (last && !last.hasBegun) $("message").value = [last.question, $("message").value].filter(Boolean).join("\n\n");
  for (const turn of turns.splice(0)) turn.remove();
  showError("");
  save();
  $("message").focus();
}

function askForKey() {
  model = null;
  $("model").textContent = "locked";
  $("unlock").hidden = false;
  if (!isTyping) $("key").focus();
}

// Offers the base and each adapter, if there is any.
function showAdapters(models) {
  const names = models.filter((each) => each.parent).map((each) => each.id);
  if (!names.includes(adapter)) adapter = "";
  $("adapter").replaceChildren(new Option(models[0].id, ""), ...names.map((name) => new Option(name, name)));
  $("adapter").value = adapter;
  $("choice").hidden = !names.length;
}

async function connect() {
  try {
    const models = (await (await call("v1/models")).json()).data;
    model = models[0];
    showAdapters(models);
    $("model").textContent = model.id;
    showProgress(null);
    for (const turn of turns) turn.draw();
  } catch (error) {
    $("model").textContent = error.code === "loading" ? "loading…" : "not available";
    showProgress(error.code === "loading" ? error.message : null);
    if (error.status === 401) askForKey();
    if (error.status === 401 && apiKey) showError("That key is wrong.");
    if (error.status === 403) showError(error.message);
  }
}

async function watchServer() {
  if (!model && $("unlock").hidden) await connect();
  if (!(await showMemory())) model = null;
  setTimeout(watchServer, 1000);
}

function copy(button, text) {
  // Unlike navigator.clipboard, this also works without HTTPS, which is how a server on another machine is opened.
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  button.textContent = isCopied ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  const question = $("message").value;
  if (running || !question.trim()) return;
  $("message").value = "";
  turns.push(new Turn($("turns"), { question }));
  answer(turns.at(-1));
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("send").onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};
$("stop").onclick = (event) => {
  if (event.detail <= 1) running?.abort();
};
$("clear").onclick = startNewChat;
$("turns").onclick = ({ target }) => {
  const turn = turns.find((each) => each.contains(target));
  if (target.matches("pre .copy")) copy(target, target.nextSibling.textContent);
  else if (target.matches(".copy")) copy(target, turn.answer);
  else if (target.matches(".restart")) startNewChat();
  else if (target.matches(".retry") && !running && $("ask").reportValidity()) answer(turn);
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  useKey(apiKey);
  $("unlock").hidden = true; // until the server refuses this key too
  $("message").focus();
  showError("");
  save();
  connect();
};
$("adapter").oninput = () => (adapter = $("adapter").value);
$("ask").oninput = save;
$("message").oninput = () => (isTyping = true);
addEventListener("submit", () => (isTyping = false));
addEventListener("pagehide", save);

// Follow the answer, unless the reader has scrolled back or is selecting text.
let lastEnd = 0;
setInterval(() => {
  const log = $("turns");
  const end = log.scrollHeight - log.clientHeight;
  if (end > lastEnd && log.scrollTop >= lastEnd - 40 && getSelection().isCollapsed) log.scrollTop = end;
  lastEnd = end;
}, 100);

restore();
watchServer();
