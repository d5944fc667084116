// The swarm in a few figures.

import { byId, setText } from "./dom.js";
import { cacheFilled, cacheParts, count, ofShownModel } from "./words.js";

const SIGNS = { good: "✓", warn: "!", bad: "✕" };

export function showVerdict(tone, text) {
  byId("verdict").className = `tag ${tone}`;
  setText(byId("verdict"), `${SIGNS[tone]} ${text}`);
}

export function showSummary({ status, model, max_length: maxLength }) {
  const [live, gone] = [ofShownModel(status, status.peers), ofShownModel(status, status.gone)];
  const missing = status.missing.reduce((total, [start, end]) => total + end - start, 0);
  document.title = `${model} · peerd`;
  setText(byId("peer-count"), `${live.length} live${gone.length ? ` · ${gone.length} gone` : ""}`);
  setText(byId("block-count"), `${status.blocks - missing} of ${status.blocks}`);
  setText(byId("context"), status.ready ? count(Math.min(status.usable_context, maxLength), "token") : "none");
  setText(byId("cache"), cacheFilled(live));
  byId("cache").title = cacheParts(live);
  showVerdict(...(status.ready ? ["good", "Ready"] : ["bad", `${count(missing, "block")} missing`]));
}
