// A conversation: its turns, and the request that is under way in it. Nothing here draws.

import { keepParsed } from "./markdown.js";
import { blankAnswer, Run } from "./run.js";

const TITLE_LENGTH = 60;

export const newId = () => Date.now().toString(36) + Math.random().toString(36).slice(2);

export class Conversation {
  run = null;
  #listener;

  /** `listener.changed` hears of all that is worth saving, and `listener.grew` of each piece of an answer. */
  constructor(listener, { id = newId(), turns = [], leftOut = 0, usedAt = Date.now() } = {}) {
    this.#listener = listener;
    Object.assign(this, { id, turns, leftOut, usedAt });
  }

  toJSON() {
    return { id: this.id, turns: this.turns, leftOut: this.leftOut, usedAt: this.usedAt };
  }

  get title() {
    return this.turns[0]?.question.trim().slice(0, TITLE_LENGTH) ?? "New chat";
  }

  /** Ends any request first. The list is never changed in place, so an old one can be put back. */
  rewrite(turns, leftOut = this.leftOut) {
    this.run?.stop();
    Object.assign(this, { run: null, turns, leftOut: Math.min(leftOut, turns.length) });
    this.#listener.changed(this);
  }

  stop() {
    if (this.run) this.rewrite(this.turns);
  }

  remove(index) {
    this.rewrite(this.turns.toSpliced(index, 1), this.leftOut - (index < this.leftOut ? 1 : 0));
  }

  /** The new turn takes the place of those from `index` on. */
  async ask(question, options, index = this.turns.length, leftOut = this.leftOut) {
    const turn = { id: newId(), question, answer: blankAnswer(options.model) };
    this.usedAt = Date.now();
    this.rewrite([...this.turns.slice(0, index), turn], index < leftOut ? 0 : leftOut);
    const run = (this.run = new Run(turn.answer));
    await run.follow({ ...options, messages: this.#messages() }, () => {
      this.#parse(turn);
      this.#listener.grew(this, turn);
    });
    if (this.run === run) this.rewrite(this.turns);
  }

  /** Finishes the Markdown that a reload or a lost peer left undone. */
  parseAll() {
    this.turns.forEach((turn) => this.#parse(turn));
  }

  #parse(turn) {
    keepParsed(turn.answer, () => (turn.answer.ending ? this.#listener.changed(this) : this.#listener.grew(this, turn)));
  }

  /** An unanswered question joins the next, since many chat templates insist that the roles alternate. */
  #messages() {
    const messages = [];
    for (const { question, answer } of this.turns.slice(this.leftOut)) {
      if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${question}`;
      else messages.push({ role: "user", content: question });
      if (answer.text.trim()) messages.push({ role: "assistant", content: answer.text });
    }
    return messages;
  }
}
