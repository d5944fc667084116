// The peer parses an answer into trees, which become elements here. No text is ever read as markup.

import { copyOnClick } from "./clipboard.js";
import { element, fromTemplate, setText } from "./dom.js";
import { parseMarkdown } from "./gateway.js";

const REST_MS = 250;
const REST_MS_PER_CHARACTER = 0.1; // so that a long block takes little from the peer that computes the answer
const STRIDE = 16384; // characters
const TAGS = new Set("blockquote br code em hr li ol p s strong table tbody td th thead tr ul".split(" "));
const HEADINGS = { h1: "h3", h2: "h4", h3: "h5", h4: "h6", h5: "h6", h6: "h6" };
const HOLDS_TEXT = "p, li, pre, td, th, h3, h4, h5, h6";

const parsing = new WeakSet();
const drawnFrom = new WeakMap();

/** Brings `answer.markdown` up to its text, sending only what is not yet settled. */
export async function keepParsed(answer, onParsed) {
  if (parsing.has(answer)) return;
  parsing.add(answer);
  while (answer.text.slice(answer.markdown.length).trim()) {
    const { blocks, settledBlocks, settledLength, length } = answer.markdown;
    const upTo = answer.text.slice(length).search(/\S/) + length + STRIDE;
    const text = answer.text.slice(settledLength, upTo).trimEnd();
    const parsed = await parseMarkdown(text).catch(() => null);
    if (parsed) {
      answer.markdown = {
        blocks: [...blocks.slice(0, settledBlocks), ...parsed.settled, ...parsed.unsettled],
        settledBlocks: settledBlocks + parsed.settled.length,
        settledLength: settledLength + text.length - parsed.rest.length,
        length: settledLength + text.length,
      };
      onParsed();
    }
    const rest = REST_MS + (answer.ending ? 0 : REST_MS_PER_CHARACTER * text.length);
    await new Promise((resolve) => setTimeout(resolve, rest));
    if (!parsed) break; // the text stays plain until more comes, or the chat is opened again
  }
  parsing.delete(answer);
}

/** Keeps the blocks that are as they were. Text that is not yet parsed goes on from the last, as it is. */
export function drawMarkdown(parent, { text, markdown }, growing) {
  const tail = parent.querySelector(".unparsed") ?? element("span", "unparsed");
  tail.remove();
  markdown.blocks.forEach((tree, index) => {
    const old = parent.children[index];
    const before = old && drawnFrom.get(old);
    const node = before === tree || JSON.stringify(before) === JSON.stringify(tree) ? old : build(tree);
    drawnFrom.set(node, tree);
    if (!old) parent.append(node);
    else if (old !== node) old.replaceWith(node);
  });
  while (parent.children.length > markdown.blocks.length) parent.lastChild.remove();
  setText(tail, text.slice(markdown.length).trimEnd());
  let last = parent;
  for (let node = parent.lastChild; node instanceof Element; node = node.lastElementChild) {
    if (node.matches(HOLDS_TEXT)) last = node;
  }
  if (growing || tail.textContent) last.append(tail);
}

function build(tree) {
  if (typeof tree === "string") return tree;
  const [tag, { start, align, language }, ...children] = tree;
  if (tag === "pre") return buildCode(language, children[0]);
  const node = document.createElement(TAGS.has(tag) ? tag : (HEADINGS[tag] ?? "span"));
  if (tag === "ol") node.start = start;
  if (tag === "table") node.tabIndex = 0; // it may scroll
  if (align) node.style.textAlign = align;
  for (const child of children) node.append(build(child));
  return node;
}

function buildCode(language, text) {
  const node = fromTemplate("code");
  const code = text.replace(/\n$/, "");
  setText(node.querySelector(".language"), language);
  setText(node.querySelector("pre"), code);
  copyOnClick(node.querySelector("button"), () => code);
  return node;
}
