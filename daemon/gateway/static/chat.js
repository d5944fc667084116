// The chat's controls: what each does to the conversations.

import { byId, element, sendOnEnter, setText, syncChildren } from "./dom.js";
import { drawLog, followEnd, redrawTurn } from "./log.js";
import { showRoute } from "./map.js";
import { Shelf } from "./shelf.js";
import { recall, remember } from "./storage.js";
import { count } from "./words.js";

const [box, composer, button, chooser, undoNotice] = ["message", "composer", "send", "conversations", "undo"].map(byId);
const stale = { all: false, turns: new Set(), frame: 0 };
const shelf = new Shelf({ changed: () => drawSoon(), grew: drawSoon });
let undo = null;

/** Once a frame, however fast the tokens come. Without a turn, it draws everything. */
function drawSoon(turn) {
  if (turn) stale.turns.add(turn);
  else stale.all = true;
  stale.frame ||= requestAnimationFrame(draw);
}

function draw() {
  const conversation = shelf.current;
  const { all, turns } = stale;
  Object.assign(stale, { all: false, turns: new Set(), frame: 0 });
  if (all) {
    drawLog(conversation, actions);
    drawControls(conversation);
  } else {
    turns.forEach((turn) => redrawTurn(conversation, turn));
  }
  showRoute(conversation.run?.legs, conversation.run?.answer.reroutes.at(-1));
}

function drawControls(conversation) {
  syncChildren(chooser, shelf.listed, {
    key: ({ id }) => id,
    create: () => element("option", ""),
    update(node, { id, title, run }) {
      node.value = id;
      setText(node, run ? `▶ ${title}` : title);
    },
  });
  chooser.value = conversation.id;
  if (undo && undo.adoptions !== conversation.adoptions) offerUndo(""); // it would take back another tab's work
  setText(button, conversation.run ? "Stop" : "Send");
  byId("discard").disabled = !conversation.turns.length;
  byId("branched").hidden = !conversation.branched;
  byId("unsaved").hidden = !shelf.currentIsUnsaved;
}

export const finishMarkdown = () => shelf.current.parseAll();

function options() {
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return { model: byId("model").value, temperature: number("temperature"), max_completion_tokens: number("limit") };
}

/** Offers to put the open conversation back as it is now. Without words, it withdraws the offer. */
function offerUndo(words) {
  const { turns, leftOut, adoptions } = shelf.current;
  undo = words ? { turns, leftOut, adoptions } : null;
  undoNotice.hidden = !words;
  setText(undoNotice.firstElementChild, words || "");
}

function open(id) {
  offerUndo("");
  shelf.current.branched = false;
  shelf.open(id);
  followEnd();
}

/** A phone's keyboard would cover the answer, so there the focus goes to the messages. */
const refocus = () => (matchMedia("(pointer: coarse)").matches ? byId("log") : box).focus();

function askAgain(index, question = shelf.current.turns[index].question, leftOut = shelf.current.leftOut) {
  if (!composer.reportValidity()) return false;
  const { turns } = shelf.current;
  const later = turns.length - index - 1;
  const replaced = (turns[index].answer.text || question !== turns[index].question) && "Replaced the answer.";
  offerUndo(later ? `Replaced the answer, and dropped ${count(later, "later turn")}.` : replaced);
  shelf.current.ask(question, options(), index, leftOut);
  followEnd();
  refocus();
  return true;
}

const actions = {
  again: askAgain,
  edited: askAgain,
  shorten: (index) => askAgain(index, undefined, Math.ceil((shelf.current.leftOut + index) / 2)),
  include() {
    shelf.current.rewrite(shelf.current.turns, 0);
    refocus();
  },
  move(index) {
    if (!composer.reportValidity()) return;
    const { question } = shelf.current.turns[index];
    open(null);
    shelf.current.ask(question, options());
    refocus();
  },
  delete(index) {
    offerUndo("Deleted the message and its answer.");
    shelf.current.remove(index);
    undoNotice.lastElementChild.focus();
  },
};

for (const field of [box, byId("temperature"), byId("limit")]) {
  field.value = recall(field.id) ?? "";
  field.addEventListener("input", () => remember(field.id, field.value));
}
composer.querySelector("details").open = Boolean(byId("temperature").value || byId("limit").value);
// A browser cannot point at a wrong option while the options are folded away.
composer.addEventListener("invalid", () => (composer.querySelector("details").open = true), true);
composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (shelf.current.run || !box.value.trim()) return;
  offerUndo("");
  shelf.current.ask(box.value, options());
  remember(box.id, (box.value = ""));
  followEnd();
});
sendOnEnter(box);
button.addEventListener("click", (event) => {
  // The second click of a double one would undo the first, and one on "Stop" must never send.
  const stopping = button.textContent === "Stop";
  if (stopping || event.detail > 1) event.preventDefault();
  if (stopping && event.detail < 2) shelf.current.stop();
});
byId("chat").addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && shelf.current.stop());
chooser.addEventListener("change", () => open(chooser.value));
byId("new").addEventListener("click", () => {
  open(null);
  box.focus();
});
byId("discard").addEventListener("click", () => {
  if (!shelf.current.turns.length) return;
  offerUndo(`Deleted “${shelf.current.title}”.`);
  shelf.current.rewrite([]);
  undoNotice.lastElementChild.focus();
});
undoNotice.lastElementChild.addEventListener("click", () => {
  shelf.current.rewrite(undo.turns, undo.leftOut);
  offerUndo("");
  refocus();
});
