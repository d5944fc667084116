// What the browser keeps for this page. The prefix holds the version of the format.

const PREFIX = "peerd.1.";

// A browser that blocks storage throws as soon as an area is named.
export const browser = () => localStorage;
export const tab = () => sessionStorage;

function attempt(use, otherwise) {
  try {
    return use();
  } catch {
    return otherwise;
  }
}

export const read = (area, name) => attempt(() => JSON.parse(area().getItem(PREFIX + name)), null);

/** Where release 0.1.0 kept the API key. */
export const releasedKey = () => attempt(() => tab().getItem("peerd-api-key"), null);

/** Null removes the item. Tells whether it worked. */
export function write(area, name, value) {
  return attempt(() => {
    if (value === null) area().removeItem(PREFIX + name);
    else area().setItem(PREFIX + name, JSON.stringify(value));
    return true;
  }, false);
}

const ours = (keys) => keys.filter((key) => key?.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));

export const storedNames = () => attempt(() => ours(Object.keys(browser())), []);

export function onWriteByOtherTab(listener) {
  addEventListener("storage", ({ key }) => ours([key]).forEach((name) => listener(name)));
}

/** A setting is each tab's own, and a new tab starts from the latest. */
export const recall = (name) => read(tab, name) ?? read(browser, name);

export function remember(name, value) {
  write(tab, name, value);
  write(browser, name, value);
}
