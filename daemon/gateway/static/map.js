// Peers as bars over the model's blocks, with the route of this page's chat drawn across them.

import { byId, element, fromTemplate, place, say, setShare, setText, syncChildren } from "./dom.js";
import { count, label, range, size, speed } from "./words.js";

const REMARKS = { entry: "entry only, no blocks", silent: "gone", left: "left" };
let status;
let route = { legs: [], change: "" };

export function showPeers(latest) {
  status = latest;
  draw();
}

export function showRoute(legs, change) {
  route = { legs, change };
  draw();
}

const ofShownModel = (peers) => peers.filter((peer) => peer.model === status.model);

function draw() {
  syncChildren(byId("coverage"), coverage(), {
    key: range,
    create: () => fromTemplate("run"),
    update: drawCoverage,
  });
  const first = (peer) => peer.start ?? peer.loading?.blocks[0] ?? status.blocks;
  const peers = ofShownModel([...status.peers, ...status.gone]).sort((a, b) => first(a) - first(b) || a.id.localeCompare(b.id));
  syncChildren(byId("peers"), peers, {
    key: (peer) => peer.id,
    create: () => fromTemplate("peer-row"),
    update: drawPeer,
  });
  say(byId("rerouted"), route.change && `↪ ${route.change}.`);
  drawHops();
}

/** Runs of blocks that have the same number of holders. */
function coverage() {
  const holding = ofShownModel(status.peers).filter((peer) => peer.start !== null && !["draining", "paused"].includes(peer.state));
  const runs = [];
  for (let block = 0; block < status.blocks; block++) {
    const missing = status.missing.some(([start, end]) => start <= block && block < end);
    const holders = missing ? 0 : holding.filter((peer) => peer.start <= block && block < peer.end).length;
    if (runs.at(-1)?.holders === holders) runs.at(-1).end++;
    else runs.push({ start: block, end: block + 1, holders });
  }
  return runs;
}

function drawCoverage(node, run) {
  place(node, run, status.blocks);
  node.className = ["bad", "warn"][run.holders] ?? "good";
  node.dataset.start = run.start;
  node.dataset.end = run.end;
  node.title = `Blocks ${range(run)}: ${count(run.holders, "holder")}`;
  setText(node.firstElementChild, ["✕", "1"][run.holders] ?? `${run.holders}`);
  setText(node.lastElementChild, [" missing", " only"][run.holders] ?? " peers");
}

function drawPeer(row, peer) {
  const part = (name) => row.querySelector(`.${name}`);
  const gone = status.gone.includes(peer);
  const state = peer.state === "serving" ? "" : (REMARKS[peer.state] ?? peer.state);
  const roles = [peer.id === status.self && "this peer", status.single_losses.includes(peer.id) && "⚠ no spare"];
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
  drawClaim(part("claim"), peer.loading);
  drawLegs(part("legs"), gone ? [] : route.legs.filter((leg) => leg.peer === peer.id));
  drawLoad(part, peer, held && !gone);
}

function drawClaim(node, claim) {
  node.hidden = !claim;
  if (!claim) return;
  const blocks = { start: claim.blocks[0], end: claim.blocks[1] };
  const progress = claim.total ? `${Math.floor((100 * claim.done) / claim.total)}% of` : "loading";
  place(node, blocks, status.blocks);
  setShare(node, "--done", claim.done, claim.total);
  node.title = claim.stage;
  setText(node, `${progress} ${range(blocks)}`);
}

function drawLegs(parent, legs) {
  syncChildren(parent, legs, {
    key: range,
    create: () => element("span", "leg"),
    update(node, leg) {
      place(node, leg, status.blocks);
      node.dataset.order = route.legs.indexOf(leg) + 1;
      node.title = `Your chat runs blocks ${range(leg)} here`;
      setText(node, range(leg));
    },
  });
}

function drawLoad(part, peer, serving) {
  part("load").hidden = !serving;
  const { cache_reserved_bytes: reserved, cache_prefix_bytes: prefixes, cache_total_bytes: total } = peer;
  const format = peer.quantization === "none" ? "" : ` · ${peer.quantization}`;
  setText(part("speed"), (peer.tokens_per_second ? speed(peer.tokens_per_second) : "not timed") + format);
  setText(part("usage"), `${size(reserved + prefixes)} of ${size(total)}`);
  setShare(part("reserved"), "width", reserved, total);
  setShare(part("prefixes"), "width", prefixes, total);
  part("meter").title = `Cache: ${size(reserved)} reserved, ${size(prefixes)} of prefixes`;
}

function drawHops() {
  const origin = byId("map").getBoundingClientRect();
  const box = (order) => byId("peers").querySelector(`[data-order="${order}"]`)?.getBoundingClientRect();
  const middle = (rect) => rect.top + rect.height / 2 - origin.top;
  const hops = route.legs.map((_, index) => {
    const [from, to] = [box(index + 1), box(index + 2)];
    if (!from || !to) return "";
    const [x, y] = [from.right - origin.left, middle(from)];
    return `M${x - 3} ${y}H${x}V${middle(to)}h3`;
  });
  byId("hops").setAttribute("d", hops.join(""));
}

new ResizeObserver(drawHops).observe(byId("map"));
