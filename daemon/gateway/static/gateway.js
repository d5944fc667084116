// Requests to the peer that served this page.

import { read, releasedKey, tab, write } from "./storage.js";

const PATIENCE_MS = 4000;

export class Refusal extends Error {
  constructor(body, status) {
    super(body?.error?.message ?? `HTTP status ${status}`);
    Object.assign(this, { status, code: body?.error?.code, starting: body?.starting });
  }
}

let key = read(tab, "key") ?? releasedKey() ?? "";

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  write(tab, "key", value);
}

async function request(path, options) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  throw new Refusal(await response.json().catch(() => null), response.status);
}

const ask = async (path, options) => (await request(path, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) })).json();

export const fetchSwarm = (model) => ask(`swarm?${new URLSearchParams({ model })}`);

export const parseMarkdown = (text) => ask("markdown", { method: "POST", body: text });

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split(/\r?\n/);
    rest = lines.pop();
    yield* lines;
  }
}

/** Yields `{route}`, `{waiting}`, `{progress}` and `{chunk}`, and throws unless the answer comes to its end. */
export async function* streamChat(fields, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", "Peerd-Stream-At-Once": "1" },
    body: JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  for await (const line of linesOf(response)) {
    const comment = line.match(/^: (route|waiting|progress) (.*)/s);
    if (comment) yield { [comment[1]]: JSON.parse(comment[2]) };
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Refusal(chunk, response.status);
    yield { chunk };
  }
  throw new Error("The connection ended before the answer did.");
}
