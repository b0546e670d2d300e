// Whatever comes from the server is put on the page as text, never as markup.

const COLOURS = ["#1fa2b8", "#d1495b", "#8a8f2a", "#6b6fd6", "#a9714b", "#d670ad", "#5f7f8f"]; // unlike the phases'
const colours = new Map();

export const byId = (id) => document.getElementById(id);

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Text is replaced only when it differs, or a selection in it would be lost.
export function setText(node, text) {
  if (node.textContent !== `${text}`) node.textContent = text;
}

export function colour(name) {
  if (!colours.has(name)) colours.set(name, COLOURS[colours.size % COLOURS.length]);
  return colours.get(name);
}

export function clock(seconds) {
  const time = new Date(seconds * 1000);
  const day = time.toDateString() === new Date().toDateString() ? "" : `${time.toLocaleDateString()} `;
  return day + time.toTimeString().slice(0, 8);
}

// Keeps a list at its end while it grows, unless the reader has scrolled away from there.
export function following(list, grow) {
  const follows = list.scrollHeight - list.scrollTop - list.clientHeight < 30;
  grow();
  if (follows) list.scrollTop = list.scrollHeight;
}

// On a narrow screen a table's rows become cards, in which each cell shows its column's head.
export function labelled(row, body) {
  const heads = body.closest("table").tHead.rows[0].cells;
  for (const cell of row.cells) cell.dataset.label = heads[cell.cellIndex].textContent;
  return row;
}

export async function call(path, init = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...init, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.error?.message ?? `Status ${response.status}`), { status: response.status });
}
