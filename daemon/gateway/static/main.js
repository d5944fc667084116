// Keeps the page up to date, and asks for the API key when the peer wants one.

import { startChat } from "./chat.js";
import { byId, say, setText } from "./dom.js";
import { fetchSwarm, hasKey, KeyNeeded, Refusal, setKey } from "./gateway.js";
import { showPeers, showRoute } from "./map.js";
import { showSessions } from "./sessions.js";
import { showSummary, showVerdict } from "./summary.js";

const POLL_MS = 1000;
const main = document.querySelector("main");
let model;
let heardAt;

const next = (target, event) => new Promise((resolve) => target.addEventListener(event, resolve, { once: true }));

function show({ status, sessions }) {
  [model, heardAt] = [status.model, new Date()];
  const unlocking = byId("unlock").contains(document.activeElement);
  byId("unlock").hidden = true;
  main.hidden = false;
  if (unlocking) byId("message").focus({ preventScroll: true });
  showOutage("");
  showSummary(status);
  showPeers(status);
  showSessions(status, sessions);
}

function showOutage(text) {
  say(byId("outage"), text);
  main.classList.toggle("outdated", text !== "");
}

async function askForKey() {
  showOutage("");
  showVerdict("warn", "Locked");
  const help = hasKey() ? "The peer refused that key." : "This peer wants the key that it was given with --api-key.";
  setText(byId("key-help"), help);
  byId("unlock").hidden = false;
  if (main.hidden) byId("key").select();
  await next(byId("unlock"), "submit");
  setKey(byId("key").value.trim());
}

byId("unlock").addEventListener("submit", (event) => event.preventDefault());
startChat({ model: () => model, onRoute: showRoute });

for (;;) {
  try {
    show(await fetchSwarm());
  } catch (error) {
    if (error instanceof KeyNeeded) {
      await askForKey();
      continue;
    }
    const age = heardAt ? ` What you see is from ${heardAt.toLocaleTimeString()}.` : "";
    const reason = error instanceof Refusal ? `: ${error.message}` : "";
    showVerdict("bad", "No answer");
    showOutage(`This peer is not answering${reason}.${age} The page keeps trying.`);
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  if (document.hidden) await next(document, "visibilitychange");
}
