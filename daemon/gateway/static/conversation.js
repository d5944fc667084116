// A conversation: its turns, and the request that is under way in it. Nothing here draws.

import { keepParsed } from "./markdown.js";
import { blankAnswer, Run } from "./run.js";

const TITLE_LENGTH = 60;

export const newId = () => Date.now().toString(36) + Math.random().toString(36).slice(2);

const isTurn = (turn) =>
  typeof turn?.question === "string" && Object.entries(blankAnswer("")).every(([name, blank]) => typeof turn.answer?.[name] === typeof blank);

export class Conversation {
  run = null;
  adoptions = 0; // of another tab's version
  branched = false; // off a conversation that another tab went on with
  #listener;

  /** `listener.changed` hears of all that is worth saving, and `listener.grew` of each piece of an answer. */
  constructor(listener, id = newId()) {
    this.#listener = listener;
    this.id = id;
    this.adopt(null);
  }

  /** Takes what was stored. Anything but a conversation leaves it empty. */
  adopt(stored) {
    const whole = Array.isArray(stored?.turns) && stored.turns.every(isTurn);
    const { turns = [], leftOut = 0, usedAt = Date.now() } = whole ? stored : {};
    Object.assign(this, { turns, leftOut, usedAt, adoptions: this.adoptions + 1 });
  }

  toJSON() {
    return { id: this.id, turns: this.turns, leftOut: this.leftOut, usedAt: this.usedAt };
  }

  get title() {
    return this.turns[0]?.question.trim().slice(0, TITLE_LENGTH) ?? "New chat";
  }

  /** Ends a request whose turn goes. The list is never changed in place, so an old one can be put back. */
  rewrite(turns, leftOut = this.leftOut) {
    if (!turns.some(({ answer }) => answer === this.run?.answer)) this.#endRun();
    Object.assign(this, { turns, leftOut: Math.min(leftOut, turns.length) });
    this.#listener.changed(this);
  }

  stop() {
    if (!this.run) return;
    this.#endRun();
    this.#listener.changed(this);
  }

  #endRun() {
    this.run?.stop();
    this.run = null;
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
    if (this.run === run) this.stop();
  }

  /** Finishes the Markdown that a reload or a lost peer left undone. */
  parseAll() {
    this.turns.forEach((turn) => this.#parse(turn));
  }

  #parse(turn) {
    keepParsed(turn.answer, () => (turn.answer.ending ? this.#listener.changed(this) : this.#listener.grew(this, turn)));
  }

  /** The turns before `index` that the model gets. One that was refused as too long would spoil all later ones. */
  #seen(index) {
    return this.turns.slice(this.leftOut, index).filter(({ answer }) => !(answer.ending === "full" && answer.error));
  }

  /** Whether the turns before this one are a good part of what was sent with it. */
  weighsOn(index) {
    const past = this.#seen(index).reduce((total, { question, answer }) => total + question.length + answer.text.length, 0);
    return past > this.turns[index].question.length / 4;
  }

  /** An unanswered question joins the next, since many chat templates insist that the roles alternate. */
  #messages() {
    const messages = [];
    for (const { question, answer } of this.#seen(this.turns.length)) {
      if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${question}`;
      else messages.push({ role: "user", content: question });
      if (answer.text.trim()) messages.push({ role: "assistant", content: answer.text });
    }
    return messages;
  }
}
