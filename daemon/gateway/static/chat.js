// The chat box. The conversation lives only in this tab.

import { Answer } from "./answer.js";
import { byId, element, setText } from "./dom.js";
import { streamChat } from "./gateway.js";
import { describeReroute } from "./words.js";

const FOLLOW_PIXELS = 40;
const [log, box, composer, button] = ["log", "message", "composer", "send"].map(byId);
let history = [];
let running = null;

export function startChat({ model, onRoute }) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  byId("chat").addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
  });
  button.addEventListener("click", (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort();
  });
  // A browser cannot point at a wrong option while the options are folded away.
  composer.addEventListener("invalid", () => (composer.querySelector("details").open = true), true);
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && box.value.trim()) send(model(), onRoute);
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    history = [];
    log.replaceChildren();
    onRoute([], "");
    box.focus();
  });
}

function setRunning(controller) {
  running = controller;
  setText(button, running ? "Stop" : "Send");
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

const option = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);

async function send(model, onRoute) {
  const [conversation, question, answer] = [history, { role: "user", content: box.value }, new Answer()];
  const messages = [...conversation, question];
  const fields = { model, messages, temperature: option("temperature"), max_completion_tokens: option("limit") };
  const ending = {};
  let legs = null;

  function take({ route, waiting, chunk }) {
    if (chunk) answer.add(chunk);
    if (waiting) answer.note(`Waiting: ${waiting.reason}`);
    if (!route) return;
    const change = legs ? describeReroute(legs, route.legs) : "";
    if (change) answer.markReroute(change);
    legs = route.legs;
    answer.note("");
    onRoute(legs, change);
  }

  box.value = "";
  log.append(element("p", "turn question", question.content), answer.node);
  log.scrollTop = log.scrollHeight;
  onRoute([], "");
  setRunning(new AbortController());
  try {
    for await (const event of streamChat(fields, running.signal)) following(() => take(event));
  } catch (error) {
    ending.stopped = running.signal.aborted;
    // fetch reports a lost connection as a TypeError, in words that differ between browsers.
    const reason = error instanceof TypeError ? "The connection to the peer was lost." : error.message;
    if (!ending.stopped) ending.error = reason;
  }
  setRunning(null);
  following(() => answer.end(ending));
  if (answer.text) conversation.push(question, { role: "assistant", content: answer.text });
  else if (ending.error) box.value ||= question.content;
}
