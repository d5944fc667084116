// Peers as bars over the model's blocks, with the route of the answer under way drawn across them.

import { byId, element, fromTemplate, place, say, setText, syncChildren } from "./dom.js";
import { drawPeer } from "./peer.js";
import { blocksOf, count, labelIn, list, ofShownModel, range } from "./words.js";

const NO_LEGS = [];
const UNTIMED = "After the next answer, this will say which peer or link limits the speed.";
let status;
let route = NO_LEGS;
let reroute = "";

export function showPeers(survey) {
  status = survey.status;
  const runs = coverage();
  syncChildren(byId("coverage"), runs, { key: range, create: () => fromTemplate("run"), update: drawCoverage });
  const first = (peer) => peer.start ?? peer.loading?.blocks[0] ?? status.blocks;
  const peers = ofShownModel(status, [...status.peers, ...status.gone]);
  syncChildren(byId("peers"), peers.sort((a, b) => first(a) - first(b) || a.id.localeCompare(b.id)), {
    key: (peer) => peer.id,
    create: () => fromTemplate("peer-row"),
    update: (row, peer) => drawPeer(row, peer, survey),
  });
  const others = status.peers.length - ofShownModel(status, status.peers).length;
  say(byId("elsewhere"), others && `Not shown: ${count(others, "peer")} of other models.`);
  say(byId("slowest"), survey.slowest ? describeSlowest(survey.slowest) : status.ready && UNTIMED);
  say(byId("spareless"), status.ready && describeSpareless(runs));
  drawRoute();
}

export function showRoute(legs = NO_LEGS, change = "") {
  if (legs === route) return;
  [route, reroute] = [legs, change];
  if (status) drawRoute();
}

/** Runs of blocks that have the same number of holders. */
function coverage() {
  const holding = ofShownModel(status, status.peers).filter((peer) => peer.start !== null && !["draining", "paused"].includes(peer.state));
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

function describeSlowest({ peer, blocks, receiver, seconds, token_seconds: whole }) {
  const name = labelIn(status, peer);
  const stage = receiver ? `The link from ${name} to ${labelIn(status, receiver)}` : `${name}, with blocks ${range(blocksOf(blocks))},`;
  const milliseconds = (time) => Number((1000 * time).toPrecision(3)).toLocaleString("en");
  return `${stage} limits the speed most. It takes ${milliseconds(seconds)} ms of the ${milliseconds(whole)} ms that a token needs.`;
}

function describeSpareless(runs) {
  const alone = runs.filter((run) => run.holders === 1).map(range);
  const needed = status.single_losses.map((id) => labelIn(status, id));
  const sentences = [
    alone.length && `Blocks ${list(alone)} have no spare.`,
    needed.length && `The swarm stops if ${list(needed, "disjunction")} goes.`,
  ].filter(Boolean);
  return sentences.length && `⚠ ${sentences.join(" ")}`;
}

function drawRoute() {
  const holding = new Set(ofShownModel(status, status.peers).filter((peer) => peer.start !== null).map((peer) => peer.id));
  say(byId("rerouted"), reroute && route.some(({ peer }) => holding.has(peer)) && `↪ ${reroute}.`);
  for (const row of byId("peers").children) {
    syncChildren(row.querySelector(".legs"), route.filter(({ peer }) => peer === row.dataset.key && holding.has(peer)), {
      key: range,
      create: () => element("span", "leg"),
      update(node, leg) {
        place(node, leg, status.blocks);
        node.dataset.order = route.indexOf(leg) + 1;
        node.title = `Your answer runs blocks ${range(leg)} here`;
        setText(node, range(leg));
      },
    });
  }
  drawHops();
}

function drawHops() {
  const origin = byId("map").getBoundingClientRect();
  const box = (order) => byId("peers").querySelector(`[data-order="${order}"]`)?.getBoundingClientRect();
  const middle = (rect) => rect.top + rect.height / 2 - origin.top;
  const hops = route.map((_, index) => {
    const [from, to] = [box(index + 1), box(index + 2)];
    if (!from || !to) return "";
    const [x, y] = [from.right - origin.left, middle(from)];
    return `M${x - 3} ${y}H${x}V${middle(to)}h3`;
  });
  byId("hops").setAttribute("d", hops.join(""));
}

new ResizeObserver(drawHops).observe(byId("map"));
