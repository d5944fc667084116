// Draws one answer: its text, how it ended, and what can be done about that.

import { say, setText } from "./dom.js";
import { drawMarkdown } from "./markdown.js";
import { count, speed } from "./words.js";

const ENDINGS = { "": "Not finished, unless in another tab", stopped: "Stopped", limit: "Cut off at your token limit" };

/** `run` is its request while that is under way. `outgrown` if it would fit with fewer earlier turns. */
export function drawAnswer(node, answer, run, outgrown) {
  const part = (name) => node.querySelector(`.${name}`);
  const full = answer.ending === "full";
  node.setAttribute("aria-busy", Boolean(run));
  part("thoughts").hidden = !answer.reasoning;
  extend(part("reasoning"), answer.reasoning.trimStart());
  drawMarkdown(part("content"), answer, Boolean(run));
  say(part("reroute"), answer.reroutes.map((change) => `↪ ${change}`).join("\n"));
  // What follows the cause is advice for programs.
  say(part("error"), answer.error && `✕ ${full ? answer.error.split(";")[0] : answer.error}`);
  part("overflow").hidden = !full;
  part("overflow").querySelector(".actions").hidden = !outgrown;
  setText(part("advice"), full ? advice(answer, outgrown) : "");
  say(part("footnote"), run?.state || footnote(answer, run));
  part("answered").hidden = Boolean(run);
  part("answered").querySelector(".copy").hidden = !answer.text;
  setText(part("again"), answer.error || !answer.ending || !answer.text ? "Retry" : "Regenerate");
}

/** Adds only what is new, so that a selection in the rest survives. */
function extend(node, text) {
  const shown = node.firstChild ?? node.appendChild(new Text());
  if (shown.length < text.length) shown.appendData(text.slice(shown.length));
}

function advice(answer, outgrown) {
  if (outgrown) return "This chat has outgrown the longest session. It can go on with less of its past.";
  if (answer.error) return "This message does not fit the longest session, so the model has not seen it. Edit it, or lower any token limit under Options.";
  return "This answer filled the longest session. Ask for less at a time, in a new chat.";
}

function footnote({ model, figures, ending, text, reasoning }, run) {
  const { tokens, cached, firstSeconds, perSecond } = figures;
  const parts = [
    run ? !text && reasoning && "Thinking…" : ENDINGS[ending],
    tokens && count(tokens, "token"),
    perSecond && speed(perSecond),
    firstSeconds && `first after ${firstSeconds.toFixed(2)} s`,
    cached && `${cached.toLocaleString("en")} cached`,
    perSecond && model,
  ];
  return parts.filter(Boolean).join(" · ");
}
