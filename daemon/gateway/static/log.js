// The open conversation's turns, with their buttons, and the end kept in view.

import { drawAnswer } from "./answer.js";
import { copyOnClick } from "./clipboard.js";
import { byId, fromTemplate, sendOnEnter, setText, syncChildren } from "./dom.js";

const END_PIXELS = 24;
const [log, list] = [byId("log"), byId("turns")];
const turnOf = new WeakMap();
const edits = new Map(); // unsent, by turn, so that they outlast a look at another chat
let following = true;
let scrolledTo = 0;

/** `actions` has a function for each button's value, and `edited`, which tells whether it sent. Each takes the turn's index. */
export function drawLog(conversation, actions) {
  syncChildren(list, conversation.turns, {
    key: (turn) => turn.id,
    create: () => createTurn(actions),
    update: (node, _, index) => drawTurn(node, conversation, index),
  });
}

export function redrawTurn(conversation, turn) {
  const index = conversation.turns.indexOf(turn);
  if (index >= 0) drawTurn(list.children[index], conversation, index);
}

export function followEnd() {
  following = true;
  keepEndInView();
}

function keepEndInView() {
  if (!following) return;
  log.scrollTop = log.scrollHeight;
  scrolledTo = log.scrollTop;
}

function drawTurn(node, conversation, index) {
  const { turns, run, leftOut } = conversation;
  const turn = turns[index];
  turnOf.set(node, turn);
  node.classList.toggle("left-out", index < leftOut);
  node.querySelector(".boundary").hidden = index !== leftOut - 1;
  setText(node.querySelector(".question"), turn.question);
  drawEditor(node);
  const outgrown = turn.answer.ending === "full" && conversation.weighsOn(index);
  drawAnswer(node.querySelector(".answer"), turn.answer, run?.answer === turn.answer ? run : null, outgrown);
}

function drawEditor(node) {
  const [box, text] = [node.querySelector("textarea"), edits.get(node.dataset.key)];
  box.form.hidden = text === undefined;
  if (text !== undefined && box.value !== text) box.value = text;
}

function createTurn(actions) {
  const node = fromTemplate("turn");
  const [editor, box] = [node.querySelector(".editor"), node.querySelector("textarea")];
  const index = () => [...list.children].indexOf(node);

  function setEditing(editing) {
    if (editing) edits.set(node.dataset.key, turnOf.get(node).question);
    else edits.delete(node.dataset.key);
    drawEditor(node);
    (editing ? box : node.querySelector("[value=edit]")).focus();
  }

  const own = { edit: () => setEditing(true), cancel: () => setEditing(false) };
  node.addEventListener("click", ({ target, detail }) => {
    // The second click of a double one would hit whatever has moved under the pointer.
    if (target.matches("button") && detail < 2) (own[target.value] ?? actions[target.value])?.(index());
  });
  editor.addEventListener("submit", (event) => {
    event.preventDefault();
    if (box.value.trim() && actions.edited(index(), box.value)) edits.delete(node.dataset.key);
  });
  box.addEventListener("input", () => edits.set(node.dataset.key, box.value));
  editor.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation();
    setEditing(false);
  });
  sendOnEnter(box);
  copyOnClick(node.querySelector("[value=copy]"), () => turnOf.get(node).answer.text);
  return node;
}

// Only scrolling up lets go of the end, since text may have come between a scroll and its event.
log.addEventListener("scroll", () => {
  if (log.scrollHeight - log.scrollTop - log.clientHeight < END_PIXELS) following = true;
  else if (log.scrollTop < scrolledTo) following = false;
  scrolledTo = log.scrollTop;
});
const resizes = new ResizeObserver(keepEndInView);
resizes.observe(log);
resizes.observe(list);
