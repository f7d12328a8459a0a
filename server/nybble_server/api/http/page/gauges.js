// The figures in the page's header.
const show = (id, text) => (document.getElementById(id).textContent = text);

function formatBytes(bytes) {
  if (!bytes) return "–";
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;
}

// Shows the server's memory, and returns whether it answered.
export async function showMemory() {
  const text = await fetch("metrics")
    .then((response) => (response.ok ? response.text() : ""))
    .catch(() => "");
  const sum = (pattern) => [...text.matchAll(pattern)].reduce((total, match) => total + Number(match[1]), 0);
  show("memory", formatBytes(sum(/^nybble_memory_bytes\{.*\} (\S+)$/gm)));
  show("weights", formatBytes(sum(/^nybble_memory_bytes\{.*use="weights".*\} (\S+)$/gm)));
  show("kv", text ? `${(100 * sum(/^nybble_kv_cache_usage_ratio (\S+)$/gm)).toFixed(1)}%` : "–");
  return Boolean(text);
}

// Starts timing an answer. Call the result with its number of tokens whenever that grows.
export function startTiming() {
  const sentMs = performance.now();
  let firstMs = null;
  return (numTokens) => {
    const nowMs = performance.now();
    firstMs ??= nowMs;
    show("latency", `${Math.round(firstMs - sentMs)} ms`);
    if (nowMs > firstMs) show("speed", `${((1000 * (numTokens - 1)) / (nowMs - firstMs)).toFixed(1)} tok/s`);
  };
}
