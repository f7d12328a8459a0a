// Calls to the server. Every failure becomes a ServerError in plain words, except for an abort.
let apiKey = "";

export class ServerError extends Error {
  // `status` is 0 if there was no reply. `code` is the API's own.
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export function useKey(key) {
  apiKey = String.fromCharCode(...new TextEncoder().encode(key)); // a header holds bytes
}

function lost(error, message) {
  return error.name === "AbortError" ? error : new ServerError(message);
}

export async function call(path, options = {}) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw lost(error, "The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server is not available (status ${response.status}).`;
  throw new ServerError(message, response.status, error?.code);
}

// The chunks of a streamed chat completion.
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { continuous_usage_stats: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const cutShort = "The connection to the server was lost before the answer was finished.";
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await reader.read().catch((error) => {
      throw lost(error, cutShort);
    });
    if (done) throw new ServerError(cutShort);
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue; // an event's end, or a keep-alive
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ServerError(chunk.error.message, response.status, chunk.error.code);
      yield chunk;
    }
  }
}
