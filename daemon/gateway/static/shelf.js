// All conversations, kept in the browser and in step with its other tabs.

import { Conversation, newId } from "./conversation.js";
import { browser, onWriteByOtherTab, read, recall, remember, storedNames, write } from "./storage.js";

const ITEM = "conversation.";

export class Shelf {
  current;
  #conversations = new Map();
  #unsaved = new WeakSet();
  #viewer;
  #listener = {
    changed: (conversation) => this.#save(conversation),
    grew: (conversation, turn) => conversation === this.current && this.#viewer.grew(turn),
  };

  /** `viewer.changed` hears when anything may have, and `viewer.grew` when only one turn has. */
  constructor(viewer) {
    this.#viewer = viewer;
    storedNames().forEach((name) => this.#load(name));
    this.open(recall("current"));
    onWriteByOtherTab((name) => this.#load(name));
    addEventListener("beforeunload", () => this.#conversations.forEach((conversation) => conversation.stop()));
    // A phone may close a hidden page without another event.
    document.addEventListener("visibilitychange", () => {
      for (const conversation of this.#conversations.values()) if (conversation.run) this.#save(conversation);
    });
  }

  /** The latest first. */
  get listed() {
    return [...new Set([this.current, ...this.#conversations.values()])].sort((a, b) => b.usedAt - a.usedAt);
  }

  get currentIsUnsaved() {
    return this.#unsaved.has(this.current);
  }

  /** Any other id opens an empty one. */
  open(id) {
    this.current = this.#conversations.get(id) ?? new Conversation(this.#listener);
    this.current.parseAll();
    remember("current", this.current.id);
    this.#viewer.changed();
  }

  /** Only conversations with turns are kept. */
  #save(conversation) {
    const kept = conversation.turns.length > 0;
    if (kept) this.#conversations.set(conversation.id, conversation);
    else this.#conversations.delete(conversation.id);
    if (write(browser, ITEM + conversation.id, kept ? conversation : null) || !kept) this.#unsaved.delete(conversation);
    else this.#unsaved.add(conversation);
    if (!kept && this.currentIsUnsaved) this.#save(this.current);
    this.#viewer.changed();
  }

  #load(name) {
    if (!name.startsWith(ITEM)) return;
    const id = name.slice(ITEM.length);
    const known = this.current?.id === id ? this.current : this.#conversations.get(id);
    if (known?.run) {
      // Two tabs went on from one conversation. Both are kept.
      Object.assign(known, { id: newId(), branched: true });
      this.#save(known);
      remember("current", this.current.id);
    }
    const conversation = known?.id === id ? known : new Conversation(this.#listener, id);
    conversation.adopt(read(browser, name));
    if (conversation.turns.length) this.#conversations.set(id, conversation);
    else this.#conversations.delete(id);
    this.#viewer.changed();
  }
}
