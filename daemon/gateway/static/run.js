// One request, which fills in its answer as the stream comes.

import { streamChat } from "./gateway.js";
import { count, describeReroute } from "./words.js";

const TOO_LONG = ["context_length_exceeded", "request_too_large"];
const TIMEABLE_MS = 100; // tokens that came closer together were one write

/** `ending` is empty while it is under way, then "done", "limit", "full", "stopped" or "failed". */
export const blankAnswer = (model) => ({
  model,
  text: "",
  reasoning: "",
  markdown: { blocks: [], settledBlocks: 0, settledLength: 0, length: 0 },
  reroutes: [],
  figures: {},
  ending: "",
  error: "",
});

export class Run {
  legs = [];
  state = "Sending…"; // why no text is coming
  #controller = new AbortController();
  #asked = performance.now();
  #first;
  #last;
  #pieces = 0;
  #finishReason;

  constructor(answer) {
    this.answer = answer;
  }

  stop() {
    this.answer.ending ||= "stopped";
    this.#controller.abort();
  }

  async follow(fields, onEvent) {
    const answer = this.answer;
    try {
      for await (const event of streamChat(fields, this.#controller.signal)) {
        if (answer.ending) return;
        this.#take(event);
        onEvent();
      }
      const cutBy = answer.figures.tokens >= fields.max_completion_tokens ? "limit" : "full";
      answer.ending ||= this.#finishReason === "length" ? cutBy : "done";
    } catch (error) {
      if (answer.ending) return;
      answer.ending = TOO_LONG.includes(error.code) ? "full" : "failed";
      // fetch reports a lost connection as a TypeError, in words that differ between browsers.
      answer.error = error instanceof TypeError ? "The connection to the peer was lost." : error.message;
    }
  }

  #take({ route, waiting, progress, chunk }) {
    if (waiting) this.state = `Waiting: ${waiting.reason}`;
    if (progress) this.state = `Read ${progress.done.toLocaleString("en")} of ${count(progress.total, "token")}…`;
    if (chunk) this.#add(chunk);
    if (!route) return;
    if (this.legs.length) this.answer.reroutes.push(describeReroute(this.legs, route.legs));
    this.legs = route.legs;
    this.state = "Reading the conversation…";
  }

  #add({ choices, usage }) {
    const answer = this.answer;
    const { content, reasoning_content: reasoning } = choices[0]?.delta ?? {};
    this.#finishReason = choices[0]?.finish_reason ?? this.#finishReason;
    if (content || reasoning) {
      answer.text += answer.text ? (content ?? "") : (content ?? "").replace(/^\n+/, "");
      answer.reasoning += reasoning ?? "";
      this.state = "";
      this.#pieces++;
      this.#last = performance.now();
      this.#first ??= this.#last;
    }
    const figures = answer.figures;
    if (usage) Object.assign(figures, { tokens: usage.completion_tokens, cached: usage.prompt_tokens_details?.cached_tokens });
    if (!this.#pieces) return;
    const [tokens, streamed] = [figures.tokens ?? this.#pieces, this.#last - this.#first];
    figures.firstSeconds = (this.#first - this.#asked) / 1000;
    figures.perSecond = 1000 * (streamed > TIMEABLE_MS ? (tokens - 1) / streamed : tokens / (this.#last - this.#asked));
  }
}
