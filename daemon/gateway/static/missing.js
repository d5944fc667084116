// The blocks that nobody serves, and the commands that bring them back.

import { copyOnClick } from "./clipboard.js";
import { byId, fromTemplate, say, setText, syncChildren } from "./dom.js";
import { blocksOf, describeStage, label, list, ofShownModel, range } from "./words.js";

export function showMissing({ status, remedies }) {
  const gaps = status.missing.map(blocksOf);
  [byId("missing").hidden, byId("blocked").hidden] = [status.ready, status.ready];
  const words = `No peer serves blocks ${list(gaps.map(range))}`;
  setText(byId("missing-title"), `✕ ${words}, so the swarm cannot answer`);
  setText(byId("blocked").firstElementChild, `${words}.`);

  const wanted = ({ start, end }) => gaps.some((gap) => gap.start < end && start < gap.end);
  const loaders = ofShownModel(status, status.peers).filter(({ loading }) => loading && wanted(blocksOf(loading.blocks)));
  say(byId("arriving"), loaders.map(describeLoader).join("\n"));
  syncChildren(byId("remedies"), remedies, {
    key: ({ purpose, command }) => purpose + command,
    create() {
      const node = fromTemplate("remedy");
      copyOnClick(node.querySelector("button"), () => node.querySelector("code").textContent);
      return node;
    },
    update(node, { purpose, command }, index) {
      setText(node.querySelector("p"), `${index ? `Or ${purpose[0].toLowerCase()}${purpose.slice(1)}` : purpose}:`);
      setText(node.querySelector("code"), command);
    },
  });
}

function describeLoader({ id, name, loading }) {
  const stage = loading.stage && ` ${describeStage({ ...loading, label: loading.stage })}`;
  return `${label(id, name)} is bringing blocks ${range(blocksOf(loading.blocks))}.${stage}`;
}
