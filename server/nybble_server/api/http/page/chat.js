// Whatever the user, the model or the server wrote goes in as text, and never as markup.
const $ = (id) => document.getElementById(id);
const history = [];
let apiKey = "";
let running = null; // the AbortController of the answer that is being written

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(path, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer was finished.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function ask(text) {
  const turns = $("turns");
  const question = add(turns, "article", text, "user");
  const answer = add(turns, "article", "", "assistant");
  const thoughts = Object.assign(add(answer, "details"), { hidden: true, open: true });
  add(thoughts, "summary", "Reasoning");
  const words = add(answer, "p");
  turns.scrollTop = turns.scrollHeight;

  const messages = [...history, { role: "user", content: text }];
  const temperature = $("temperature").value === "" ? null : Number($("temperature").value);
  const body = JSON.stringify({ messages, temperature, stream: true, stream_options: { continuous_usage_stats: true } });
  const sent = performance.now();
  let first = null;
  let hasBegun = false; // white space before the answer is not shown
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices: [choice], usage } of chunksOf(response)) {
      const { content, reasoning } = choice.delta;
      if (reasoning) Object.assign(thoughts, { hidden: false }).append(reasoning);
      if (content && (hasBegun || content.trim())) {
        words.append(hasBegun ? content : content.trimStart());
        hasBegun = true;
      }
      if (choice.finish_reason === "length") add(answer, "small", "The answer reached its limit of tokens.");
      if (usage.completion_tokens === 0) continue;
      const now = performance.now();
      first ??= now;
      $("latency").textContent = `${Math.round(first - sent)} ms`;
      if (now > first) $("speed").textContent = `${((1000 * (usage.completion_tokens - 1)) / (now - first)).toFixed(1)} tok/s`;
    }
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
  if (!answer.isConnected) return; // a new chat has begun
  if (first === null) {
    question.remove();
    answer.remove();
    $("message").value ||= text; // so that it can be sent again
  } else {
    history.push(messages.at(-1), { role: "assistant", content: words.textContent });
  }
}

async function showModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    showError("");
  } catch (error) {
    const needsKey = !$("unlock").hidden;
    $("model").textContent = needsKey ? "locked" : "not ready";
    if (!needsKey) setTimeout(showModel, 1000);
    else if (apiKey) showError("That key is wrong.");
  }
}

async function showMemory() {
  const text = await fetch("metrics").then((response) => response.text(), () => "");
  const sum = (pattern) => [...text.matchAll(pattern)].reduce((total, match) => total + Number(match[1]), 0);
  const size = (bytes) => (!bytes ? "–" : bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`);
  $("memory").textContent = size(sum(/^nybble_memory_bytes\{.*\} (\S+)$/gm));
  $("weights").textContent = size(sum(/^nybble_memory_bytes\{.*use="weights".*\} (\S+)$/gm));
  $("kv").textContent = text ? `${(100 * sum(/^nybble_kv_cache_usage_ratio (\S+)$/gm)).toFixed(1)}%` : "–";
  setTimeout(showMemory, 1000);
}

$("ask").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("message").value.trim();
  if (running || !text) return;
  running = new AbortController();
  $("message").value = "";
  showError("");
  [$("send").hidden, $("stop").hidden] = [true, false];
  await ask(text);
  [$("send").hidden, $("stop").hidden] = [false, true];
  running = null;
  $("message").focus();
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("clear").onclick = () => {
  running?.abort();
  history.length = 0;
  $("turns").replaceChildren();
  showError("");
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  showModel();
};

// Follow the answer, unless the reader has scrolled back.
let lastHeight = 0;
setInterval(() => {
  const turns = $("turns");
  if (turns.scrollHeight > lastHeight && turns.scrollTop + turns.clientHeight >= lastHeight - 40) turns.scrollTop = turns.scrollHeight;
  lastHeight = turns.scrollHeight;
}, 100);

showModel();
showMemory();
