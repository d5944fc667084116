// What the browser keeps for this page. The prefix holds the version of the format.

const PREFIX = "peerd.1.";

// A browser that blocks storage throws as soon as an area is named.
export const browser = () => localStorage;
export const tab = () => sessionStorage;

export function read(area, name) {
  try {
    return JSON.parse(area().getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** Where release 0.1.0 kept the API key. */
export function releasedKey() {
  try {
    return tab().getItem("peerd-api-key");
  } catch {
    return null;
  }
}

/** Null removes the item. Tells whether it worked. */
export function write(area, name, value) {
  try {
    if (value === null) area().removeItem(PREFIX + name);
    else area().setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

const ours = (keys) => keys.filter((key) => key?.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));

export function storedNames() {
  try {
    return ours(Object.keys(browser()));
  } catch {
    return [];
  }
}

export function onWriteByOtherTab(listener) {
  addEventListener("storage", ({ key }) => ours([key]).forEach((name) => listener(name)));
}

/** A setting is each tab's own, and a new tab starts from the latest. */
export const recall = (name) => read(tab, name) ?? read(browser, name);

export function remember(name, value) {
  write(tab, name, value);
  write(browser, name, value);
}
