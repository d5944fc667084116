// One peer's row of the map.

import { place, say, setShare, setText } from "./dom.js";
import { blocksOf, cacheFilled, cacheParts, count, describeStage, label, range, speed } from "./words.js";

const REMARKS = { entry: "entry only, no blocks", silent: "gone", left: "left" };

export function drawPeer(row, peer, { status, slowest }) {
  const part = (name) => row.querySelector(`.${name}`);
  const gone = status.gone.includes(peer);
  const state = peer.state === "serving" ? "" : (REMARKS[peer.state] ?? peer.state);
  const roles = [
    peer.id === status.self && "this peer",
    slowest?.peer === peer.id && !slowest.receiver && "slowest",
    peer.spares.length && "warm spare",
    status.single_losses.includes(peer.id) && "⚠ no spare",
  ];
  row.dataset.state = peer.state;
  setText(part("name"), label(peer.id, peer.name));
  part("name").title = [peer.id, ...peer.addresses].join("\n");
  setText(part("role"), roles.filter(Boolean).join("\n"));

  const held = peer.start !== null;
  const caption = held ? [gone ? `✕ ${range(peer)}` : range(peer), state].filter(Boolean).join(" · ") : "";
  say(part("bar"), caption);
  part("bar").title = caption;
  if (held) place(part("bar"), peer, status.blocks);
  part("bar").classList.toggle("gone", gone);
  say(part("remark"), !held && !peer.loading && state);
  say(part("about"), about(peer));
  drawClaim(part("claim"), peer.loading, status.blocks);
  drawLoad(part, peer, held && !gone);
}

function about({ path, device, quantization, loading, spares }) {
  const lines = [
    path && [path, device, quantization === "none" ? "unquantized" : quantization].filter(Boolean).join(" · "),
    loading?.stage && describeStage({ ...loading, label: loading.stage }),
    ...spares.map(({ blocks, cached, tokens }) => `Warm for blocks ${range(blocksOf(blocks))}: ${cached.toLocaleString("en")} of ${count(tokens, "token")}`),
  ];
  return lines.filter(Boolean).join("\n");
}

function drawClaim(node, claim, total) {
  node.hidden = !claim;
  if (!claim) return;
  place(node, blocksOf(claim.blocks), total);
  setShare(node, "--done", claim.done, claim.total);
  setText(node, `loading ${range(blocksOf(claim.blocks))}`);
}

function drawLoad(part, peer, serving) {
  part("load").hidden = !serving;
  setText(part("speed"), peer.tokens_per_second ? speed(peer.tokens_per_second) : "not timed");
  setText(part("usage"), cacheFilled([peer]));
  setShare(part("reserved"), "width", peer.cache_reserved_bytes, peer.cache_total_bytes);
  setShare(part("prefixes"), "width", peer.cache_prefix_bytes, peer.cache_total_bytes);
  part("meter").title = cacheParts([peer]);
}
