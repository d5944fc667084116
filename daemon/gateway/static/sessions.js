// The swarm's sessions, each on its route.

import { copyOnClick } from "./clipboard.js";
import { byId, element, fromTemplate, place, say, setText, syncChildren } from "./dom.js";
import { count, label, labelIn, range } from "./words.js";

export function showSessions({ status, sessions: shown }) {
  syncChildren(byId("sessions"), shown, {
    key: ({ entry, session }) => `${entry} ${session.id}`,
    create() {
      const row = fromTemplate("session-row");
      copyOnClick(row.querySelector("button"), () => row.dataset.cancel);
      return row;
    },
    update: (row, item) => drawSession(row, item, status),
  });
  const unlisted = status.peers.reduce((total, peer) => total + peer.sessions, 0) - shown.length;
  if (unlisted > 0) say(byId("unlisted"), `${count(unlisted, "session")} not listed.`);
  else say(byId("unlisted"), !shown.length && "None now. Requests from every client appear here on their routes.");
}

function drawSession(row, { entry, session, cancel }, status) {
  const part = (name) => row.querySelector(`.${name}`);
  const tokens = `${session.prompt_tokens} in, ${session.completion_tokens} out`;
  const model = status.peers.find((peer) => peer.id === session.legs[0]?.peer)?.model ?? status.model;
  const legs = model === status.model ? session.legs : [];
  row.dataset.cancel = cancel;
  part("copy").hidden = !cancel;
  part("copy").title = `To run on the machine of ${labelIn(status, entry)}: ${cancel}`;
  setText(part("name"), session.id.slice(0, 8));
  part("name").title = session.id;
  setText(part("role"), `via ${labelIn(status, entry)}`);
  setText(part("state"), session.state.split(":")[0]);
  setText(part("usage"), `${tokens} · ${Math.round(session.seconds)} s`);
  say(part("remark"), session.legs.length ? !legs.length && `on ${model}` : session.state);
  syncChildren(part("legs"), legs, {
    key: range,
    create: () => element("code", "bar"),
    update(node, leg) {
      place(node, leg, status.blocks);
      node.title = `Blocks ${range(leg)} on ${label(leg.peer, leg.name)}\n${leg.peer}`;
      setText(node, label(leg.peer, leg.name));
    },
  });
}
