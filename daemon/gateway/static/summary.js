// The swarm in a few figures, and what its owner should know.

import { byId, say, setText } from "./dom.js";
import { count, labelIn, list, range, size } from "./words.js";

const SIGNS = { good: "✓", warn: "!", bad: "✕" };

export function showVerdict(tone, text) {
  byId("verdict").className = `tag ${tone}`;
  setText(byId("verdict"), `${SIGNS[tone]} ${text}`);
}

export function showSummary(status) {
  const sum = (field) => status.peers.reduce((total, peer) => total + peer[field], 0);
  const missing = status.missing.reduce((total, [start, end]) => total + end - start, 0);
  const gone = status.gone.length ? ` · ${status.gone.length} gone` : "";
  document.title = `${status.model} · peerd`;
  setText(byId("model"), status.model);
  setText(byId("peer-count"), `${status.peers.length} live${gone}`);
  setText(byId("block-count"), `${status.blocks - missing} of ${status.blocks}`);
  setText(byId("context"), status.ready ? count(status.usable_context, "token") : "none");
  setText(byId("cache"), `${size(sum("cache_reserved_bytes"))} of ${size(sum("cache_total_bytes"))}`);
  showVerdict(...(status.ready ? ["good", "Ready"] : ["bad", `${count(missing, "block")} missing`]));
  byId("advice").classList.toggle("bad", !status.ready);
  say(byId("advice"), advice(status));
}

function advice(status) {
  const { missing, single_losses: needed } = status;
  if (missing.length) {
    const gaps = list(missing.map(([start, end]) => range({ start, end })));
    return `No peer serves blocks ${gaps}, so the swarm cannot answer until one does. "swarmctl doctor" on ${labelIn(status, status.self)} says what to do.`;
  }
  if (!needed.length) return "";
  const [points, which] = needed.length === 1 ? ["point", "it"] : ["points", "any of them"];
  return `⚠ Single ${points} of failure: ${list(needed.map((id) => labelIn(status, id)))}. The swarm stops if ${which} goes.`;
}
