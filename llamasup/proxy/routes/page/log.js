// The two panes of log lines.
import { byId, clock, element, following } from "./common.js";

const KEPT_LINES = 300;
const PANES = { events: "llamasup", lines: "llama-server" };

export let lastEntry = 0;

export function clearLog() {
  lastEntry = 0;
  for (const id of Object.keys(PANES)) byId(id).replaceChildren();
}

export function showLog(entries) {
  for (const [id, source] of Object.entries(PANES)) {
    const list = byId(id);
    following(list, () => {
      for (const entry of entries.filter((entry) => entry.source === source).slice(-KEPT_LINES)) {
        const line = element("li", ` ${entry.model ? `[${entry.model}] ` : ""}${entry.text}`, entry.level);
        line.prepend(element("time", clock(entry.time)));
        list.append(line);
      }
      while (list.children.length > KEPT_LINES) list.firstChild.remove();
    });
  }
  lastEntry = entries.at(-1)?.number ?? lastEntry;
}
