// Changes to the page touch only what differs, so that focus and selection survive them.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Hides the node while there is nothing to say. */
export function say(node, text) {
  node.hidden = !text;
  setText(node, text || "");
}

/** Gives `parent` one child for each item, keeping those whose key it already has. */
export function syncChildren(parent, items, { key, create, update }) {
  const wanted = new Map(items.map((item) => [key(item), item]));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(child.dataset.key)) kept.set(child.dataset.key, child);
    else child.remove();
  }
  [...wanted].forEach(([name, item], index) => {
    const child = kept.get(name) ?? create();
    child.dataset.key = name;
    update(child, item, index);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

/** Not on Shift+Enter, which makes a new line, nor while an input method is at work. */
export function sendOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}

export function setShare(node, name, part, whole) {
  node.style.setProperty(name, `${whole ? Math.min(100, (100 * part) / whole) : 0}%`);
}

/** Lays the node over its blocks, on a track of `total`. */
export function place(node, { start, end }, total) {
  setShare(node, "left", start, total);
  setShare(node, "width", end - start, total);
}
