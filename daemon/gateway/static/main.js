// Keeps the page up to date, through the peer's start-up, its demand for a key, and its silences.

import { finishMarkdown } from "./chat.js";
import { byId, element, say, setText, syncChildren } from "./dom.js";
import { fetchSwarm, hasKey, Refusal, setKey } from "./gateway.js";
import { showPeers } from "./map.js";
import { showMissing } from "./missing.js";
import { showSessions } from "./sessions.js";
import { recall, remember } from "./storage.js";
import { showSummary, showVerdict } from "./summary.js";
import { describeStage } from "./words.js";

const POLL_MS = 1000;
const main = document.querySelector("main");
const [models, unlock] = [byId("model"), byId("unlock")];
let wanted = recall("model") ?? "";
let heardAt;
let wake;

const next = (target, event) => new Promise((resolve) => target.addEventListener(event, resolve, { once: true }));

function setView(view) {
  main.dataset.view = view;
  for (const button of byId("views").children) button.setAttribute("aria-pressed", button.value === view);
}

/** With neither an outage nor a stage of the start-up, the peer has answered. */
function showPage({ outage, stage }) {
  const unlocking = unlock.contains(document.activeElement);
  [unlock.hidden, main.hidden, byId("skip").hidden] = [true, false, false];
  if (unlocking) byId("message").focus();
  say(byId("outage"), outage);
  main.classList.toggle("outdated", Boolean(outage || stage));
  byId("startup").hidden = !stage;
  if (!stage) return;
  setText(byId("stage"), describeStage(stage));
  if (stage.total) byId("stage-progress").value = stage.done / stage.total;
  else byId("stage-progress").removeAttribute("value");
}

/** A name goes without its owner or folder where that is enough, since a phone cuts off the end. */
function showModels(names, chosen) {
  const short = (name) => name.split("/").at(-1);
  syncChildren(models, names, {
    key: (name) => name,
    create: () => element("option", ""),
    update(node, name) {
      node.value = name;
      setText(node, names.filter((other) => short(other) === short(name)).length > 1 ? name : short(name));
    },
  });
  if (models.value !== chosen) models.value = chosen;
  [models.hidden, models.title] = [false, chosen];
}

function showSurvey(survey) {
  if (main.hidden || main.classList.contains("outdated")) finishMarkdown();
  heardAt = new Date();
  const lost = wanted !== "" && wanted !== survey.model;
  showModels(lost ? [...survey.models, wanted] : survey.models, wanted || survey.model);
  showPage({ outage: lost && `No peer has ${wanted} any more. Start its peers again, or choose another model.` });
  byId("swarm").hidden = lost;
  if (lost) return showVerdict("bad", "Model gone");
  showSummary(survey);
  showMissing(survey);
  showPeers(survey);
  showSessions(survey);
}

function showTrouble(error) {
  if (error.starting) {
    showVerdict("warn", "Starting");
    return showPage({ stage: error.starting });
  }
  const age = heardAt ? ` What you see is from ${heardAt.toLocaleTimeString()}.` : "";
  const reason = error instanceof Refusal ? `: ${error.message}` : "";
  showVerdict("bad", "No answer");
  showPage({ outage: `This peer is not answering${reason}.${age} The page keeps trying.` });
}

async function askForKey() {
  showPage({});
  showVerdict("warn", "Locked");
  const help = hasKey() ? "The peer refused that key." : "This peer wants the key that it was given with --api-key.";
  setText(byId("key-help"), help);
  [unlock.hidden, main.hidden, byId("skip").hidden] = [false, true, true];
  byId("key").focus();
  byId("key").select();
  await next(unlock, "submit");
  setKey(byId("key").value.trim());
}

unlock.addEventListener("submit", (event) => event.preventDefault());
byId("views").addEventListener("click", ({ target }) => target.value && setView(target.value));
byId("skip").addEventListener("click", () => {
  setView("chat");
  byId("message").focus();
});
byId("blocked").lastElementChild.addEventListener("click", () => {
  setView("swarm");
  byId("swarm").focus();
  byId("swarm").scrollTop = 0;
});
models.addEventListener("change", () => {
  remember("model", (wanted = models.value));
  wake();
});

for (;;) {
  const asked = wanted;
  try {
    const survey = await fetchSwarm(asked);
    if (asked !== wanted) continue;
    showSurvey(survey);
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    showTrouble(error);
  }
  await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
  if (document.hidden) await next(document, "visibilitychange");
}
