// Figures and names as the page writes them.

/** As `swarmctl` prints it. The id's end tells apart the peers of one host. */
export const label = (id, name) => `${name ?? ""}${name ? "#" : "…"}${id.slice(-6)}`;

export const labelIn = (status, id) => label(id, [...status.peers, ...status.gone].find((peer) => peer.id === id)?.name);

export const ofShownModel = (status, peers) => peers.filter((peer) => peer.model === status.model);

export const blocksOf = ([start, end]) => ({ start, end });

export const range = ({ start, end }) => `${start}:${end}`;

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const list = (words, type = "conjunction") => new Intl.ListFormat("en", { type }).format(words);

export const speed = (perSecond) => `${perSecond.toFixed(perSecond < 100 ? 1 : 0)} tok/s`;

export function size(bytes) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${units[power]}`;
}

const sum = (peers, field) => peers.reduce((total, peer) => total + peer[`cache_${field}_bytes`], 0);

export const cacheFilled = (peers) => `${size(sum(peers, "reserved") + sum(peers, "prefix"))} of ${size(sum(peers, "total"))}`;

export const cacheParts = (peers) => `Cache: ${size(sum(peers, "reserved"))} reserved, ${size(sum(peers, "prefix"))} of kept prefixes`;

export const describeStage = ({ label: doing, done, total }) => (total ? `${doing}: ${size(done)} of ${size(total)}` : `${doing}…`);

const sameLeg = (a, b) => a.peer === b.peer && a.start === b.start && a.end === b.end;

export function describeReroute(before, after) {
  const added = after.filter((leg) => !before.some((old) => sameLeg(old, leg)));
  if (!added.length) return "Reconnected to the same peers";
  const dropped = before.filter((old) => !after.some((leg) => leg.peer === old.peer));
  const from = dropped.length ? ` from ${list(dropped.map((leg) => label(leg.peer, leg.name)))}` : "";
  return `Re-routed${from} to ${list(added.map((leg) => `${label(leg.peer, leg.name)} (blocks ${range(leg)})`))}`;
}
