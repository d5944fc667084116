// Requests to the peer that served this page.

const KEY_ITEM = "peerd-api-key";
const SWARM_TIMEOUT_MS = 4000;

export class Refusal extends Error {}
export class KeyNeeded extends Refusal {}

let key = "";
withStorage((storage) => (key = storage.getItem(KEY_ITEM) ?? ""));

function withStorage(use) {
  try {
    use(sessionStorage);
  } catch {
    // The browser blocks storage, so the key lasts until the page is reloaded.
  }
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  withStorage((storage) => storage.setItem(KEY_ITEM, value));
}

async function request(path, options) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `HTTP status ${response.status}`;
  throw response.status === 401 ? new KeyNeeded(message) : new Refusal(message);
}

export async function fetchSwarm() {
  return (await request("swarm", { signal: AbortSignal.timeout(SWARM_TIMEOUT_MS) })).json();
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split(/\r?\n/);
    rest = lines.pop();
    yield* lines;
  }
}

/** Yields `{route}`, `{waiting}` and `{chunk}`, and throws unless the answer comes to its end. */
export async function* streamChat(fields, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  for await (const line of linesOf(response)) {
    const comment = line.match(/^: (route|waiting) (.*)/s);
    if (comment) yield { [comment[1]]: JSON.parse(comment[2]) };
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield { chunk };
  }
  throw new Error("The connection ended before the answer did.");
}
