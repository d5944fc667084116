// One answer in the chat, as it streams in.

import { element, fromTemplate, say } from "./dom.js";
import { count, speed } from "./words.js";

export class Answer {
  node = fromTemplate("answer");
  text = "";
  #writing = this.#part("content");
  #asked = performance.now();
  #first;
  #last;
  #usage;
  #finishReason;

  #part(name) {
    return this.node.querySelector(`.${name}`);
  }

  note(text) {
    say(this.#part("footnote"), text);
  }

  /** Shows where in the text the route changed. */
  markReroute(description) {
    this.#writing.append(element("span", "reroute notice warn", `↪ ${description}`));
  }

  add({ choices, usage }) {
    this.#usage = usage ?? this.#usage;
    this.#finishReason = choices[0]?.finish_reason ?? this.#finishReason;
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    if (reasoning) {
      this.node.querySelector("details").hidden = false;
      this.#write("reasoning", reasoning);
    }
    if (content) {
      this.#write("content", this.text.trim() ? content : content.trimStart());
      this.text += content;
    }
  }

  #write(name, text) {
    this.#last = performance.now();
    this.#first ??= this.#last;
    this.#writing = this.#part(name);
    if (this.#writing.lastChild instanceof Text) this.#writing.lastChild.appendData(text);
    else this.#writing.append(text);
    this.note("");
  }

  end({ stopped = false, error = "" }) {
    this.node.removeAttribute("aria-busy");
    say(this.#part("error"), error && `✕ ${error}`);
    this.note(stopped ? "Stopped." : this.#figures().filter(Boolean).join(" · "));
  }

  #figures() {
    if (!this.#usage) return [];
    const tokens = this.#usage.completion_tokens;
    const cached = this.#usage.prompt_tokens_details?.cached_tokens;
    return [
      count(tokens, "token"),
      this.#last > this.#first && speed((1000 * (tokens - 1)) / (this.#last - this.#first)),
      this.#first && `first after ${((this.#first - this.#asked) / 1000).toFixed(2)} s`,
      cached && `${cached} cached`,
      this.#finishReason === "length" && "cut off at the limit",
    ];
  }
}
