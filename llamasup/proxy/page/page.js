// Whatever comes from the server is put on the page as text, never as markup.
"use strict";

const POLL_MS = 1000;
const PLOT_MS = 5 * 60 * 1000;
const KEPT_LINES = 300;
const MAX_TOKENS = 512;
const COLOURS = ["#3b78d8", "#e0822b", "#2ea36b", "#b05cc6", "#d1495b", "#1fa2b8", "#8a8f2a"];

const byId = (id) => document.getElementById(id);
const rows = new Map(); // by model, kept so that a button is not replaced under a click
const speeds = new Map(); // by model: its counters at the last look, and the points so far
let models = [];
let lastEntry = 0;
let answering = null;

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function colour(name) {
  return COLOURS[Math.max(models.findIndex((model) => model.name === name), 0) % COLOURS.length];
}

function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`;
}

async function call(path, init = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...init, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw Object.assign(new Error(body.error?.message ?? `Status ${response.status}`), { status: response.status });
}

// Adds up the layers or the memory of a model's workers, by device.
function summed(model, part) {
  const sums = {};
  for (const { placement } of model.workers.length ? model.workers : [model]) {
    for (const [name, amount] of Object.entries(placement[part])) sums[name] = (sums[name] ?? 0) + amount;
  }
  return sums;
}

function showModels() {
  const names = models.map((model) => model.name);
  if (names.join("\n") !== [...rows.keys()].join("\n")) {
    rows.clear();
    for (const name of names) rows.set(name, byId("model").content.firstElementChild.cloneNode(true));
    byId("models").replaceChildren(...rows.values());
    const chats = models.filter((model) => model.kind === "chat");
    byId("chosen").replaceChildren(...chats.map((model) => new Option(model.name, model.name)));
  }
  for (const model of models) {
    const cell = (name) => rows.get(model.name).querySelector(name);
    const isLoaded = model.workers.length > 0;
    const { context, slots, measured } = model.placement;
    const memory = Object.entries(summed(model, "memory")).map(([name, bytes]) => `${name} ${size(bytes)}`);
    const texts = {
      name: model.name,
      aliases: [...model.aliases, ...(model.pinned ? ["(pinned)"] : [])].join(" "),
      kind: model.kind,
      state: model.state,
      layers: Object.entries(summed(model, "layers")).map(([name, count]) => `${count} on ${name}`).join(", "),
      memory: `${isLoaded ? "" : "needs "}${measured ? "" : "roughly "}${memory.join(", ")}`,
      allowance: model.cache_allowance ? `and up to ${size(model.cache_allowance)} of prompt cache` : "",
      context,
      slots: `${slots} ${slots === 1 ? "slot" : "slots"}`,
      running: model.running,
      waiting: model.waiting,
      restarts: model.restarts,
      action: isLoaded ? "Unload" : "Load",
    };
    for (const [name, text] of Object.entries(texts)) {
      if (cell(`.${name}`).textContent !== `${text}`) cell(`.${name}`).textContent = text;
    }
    cell(".swatch").style.background = colour(model.name);
    cell(".layers").title = model.workers.map((worker) => worker.device).join(", ");
    cell(".state").className = `state ${model.state}`;
    Object.assign(cell("progress"), { hidden: model.state !== "loading", value: model.progress });
    cell(".action").disabled = ["waiting", "loading", "unloading"].includes(model.state);
    cell(".action").onclick = () => act(isLoaded ? "unload" : "load", model.name);
  }
}

function showWarnings() {
  const texts = models.flatMap((model) => model.warnings.map((text) => `${model.name}: ${text}`));
  if (byId("warnings").textContent === texts.join("")) return; // or a selection in it would be lost
  byId("warnings").replaceChildren(...texts.map((text) => element("p", text)));
}

function showErrors() {
  const failed = models.filter((model) => model.last_error);
  const signature = JSON.stringify(failed.map((model) => [model.name, model.last_error]));
  if (byId("errors").dataset.shown === signature) return; // or an opened one would close
  byId("errors").dataset.shown = signature;
  byId("errors").replaceChildren(...failed.map((model) => {
    const details = element("details");
    const summary = `Last error of ${model.name}: ${model.last_error.split("\n")[0]}`;
    details.append(element("summary", summary, "error"), element("pre", model.last_error));
    return details;
  }));
}

function showMemory(memories) {
  byId("memory").replaceChildren(...memories.flatMap((memory) => {
    const part = (model, bytes, title, className) => {
      const span = Object.assign(element("span", "", className), { title });
      span.style.width = `${(100 * bytes) / Math.max(memory.budget, 1)}%`;
      span.style.background = colour(model.name);
      return span;
    };
    const loaded = models.filter((model) => model.workers.length);
    const bar = element("div", "", "bar");
    bar.append(...loaded.map((model) => part(model, summed(model, "memory")[memory.name] ?? 0, model.name)));
    for (const model of memory.cache_allowance ? loaded : []) {
      bar.append(part(model, model.cache_allowance, `${model.name}'s prompt cache`, "allowed"));
    }
    const budget = `${size(memory.budget)} ${memory.is_limit ? "allowed" : "available"}`;
    const line = element("div", `${memory.name}: ${size(memory.allocated)} of ${budget} `);
    if (memory.cache_allowance) line.append(element("small", `and up to ${size(memory.cache_allowance)} of prompt caches`));
    return [line, bar];
  }));
}

function noteSpeeds(metrics) {
  const totals = new Map();
  const pattern = /^llamacpp:tokens_predicted_(seconds_)?total\{model=(".*"),replica="\d+"\} (\S+)$/gm;
  for (const [, isTime, quotedName, value] of metrics.matchAll(pattern)) {
    const name = JSON.parse(quotedName);
    if (!totals.has(name)) totals.set(name, { tokens: 0, seconds: 0 });
    totals.get(name)[isTime ? "seconds" : "tokens"] += Number(value);
  }
  for (const { name } of models) {
    const now = totals.get(name) ?? { tokens: 0, seconds: 0 };
    const { before = now, points = [] } = speeds.get(name) ?? {};
    if (now.tokens > before.tokens && now.seconds > before.seconds) {
      points.push([Date.now(), (now.tokens - before.tokens) / (now.seconds - before.seconds)]);
    }
    speeds.set(name, { before: now, points: points.filter(([time]) => time > Date.now() - PLOT_MS) });
  }
}

function showPlot() {
  const series = [...speeds].filter(([, { points }]) => points.length);
  const most = Math.max(10, ...series.flatMap(([, { points }]) => points.map(([, speed]) => speed)));
  const step = 10 ** Math.floor(Math.log10(most));
  const top = Math.ceil(most / step) * step;
  const span = Math.min(PLOT_MS, Math.ceil(performance.now() / 30000) * 30000); // since the opening
  const x = (time) => 595 - (545 * (Date.now() - time)) / span;
  const y = (speed) => 150 - (140 * speed) / top;
  const parts = [0, top / 2, top].flatMap((speed) => [
    shape("line", { x1: 50, x2: 595, y1: y(speed), y2: y(speed) }),
    shape("text", { x: 44, y: y(speed) + 4, "text-anchor": "end" }, speed),
  ]);
  parts.push(shape("text", { x: 50, y: 167 }, `${span / 1000} s ago`));
  parts.push(shape("text", { x: 595, y: 167, "text-anchor": "end" }, "now"));
  const legend = [];
  for (const [name, { points }] of series) {
    const places = points.map(([time, speed]) => [x(time), y(speed)]);
    parts.push(shape("polyline", { points: places.join(" "), stroke: colour(name) }));
    parts.push(...places.map(([cx, cy]) => shape("circle", { cx, cy, r: 2, fill: colour(name) })));
    const entry = element("span", `${name}: ${points.at(-1)[1].toFixed(1)}`);
    entry.prepend(element("span", "", "swatch"));
    entry.firstChild.style.background = colour(name);
    legend.push(entry);
  }
  byId("plot").replaceChildren(...parts);
  byId("legend").replaceChildren(...legend);
}

function showEntries(entries) {
  for (const [id, source] of [["events", "llamasup"], ["lines", "llama-server"]]) {
    const list = byId(id);
    const follows = list.scrollHeight - list.scrollTop - list.clientHeight < 30;
    for (const entry of entries.filter((entry) => entry.source === source).slice(-KEPT_LINES)) {
      const line = element("li", ` ${entry.model ? `[${entry.model}] ` : ""}${entry.text}`, entry.level);
      line.prepend(element("time", new Date(entry.time * 1000).toTimeString().slice(0, 8)));
      list.append(line);
    }
    while (list.children.length > KEPT_LINES) list.firstChild.remove();
    if (follows) list.scrollTop = list.scrollHeight;
  }
  lastEntry = entries.at(-1)?.number ?? lastEntry;
}

function showConnection(text, className) {
  Object.assign(byId("connection"), { textContent: text, className });
}

async function refresh() {
  try {
    const status = await (await call("status")).json();
    models = status.models;
    byId("sign-in").hidden = true;
    document.querySelector("main").hidden = false;
    showConnection(status.healthy ? "serving" : "not ready", status.healthy ? "good" : "warning");
    showModels();
    showWarnings();
    showErrors();
    showMemory(status.memory);
    showEntries((await (await call(`logs?after=${lastEntry}`)).json()).entries);
    noteSpeeds(await (await call("../metrics")).text());
    showPlot();
  } catch (error) {
    const needsKey = error.status === 401;
    byId("sign-in").hidden = !needsKey;
    document.querySelector("main").hidden ||= needsKey;
    const wrongKey = sessionStorage.getItem("key") ? "That key is wrong" : "";
    showConnection(needsKey ? wrongKey : `No answer: ${error.message}`, "error");
  }
}

async function act(action, name) {
  byId("refusal").textContent = "";
  try {
    await call(`${action}?model=${encodeURIComponent(name)}`, { method: "POST" });
  } catch (error) {
    byId("refusal").textContent = error.message;
  }
}

async function readAnswer(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      const delta = event.choices[0]?.delta ?? {};
      if (delta.reasoning_content) byId("answer").append(element("span", delta.reasoning_content, "quiet"));
      byId("answer").append(delta.content ?? "");
      if (event.timings) {
        const { predicted_n: count, predicted_per_second: speed } = event.timings;
        byId("speed").textContent = `${count} tokens, ${(speed ?? 0).toFixed(1)} a second`;
      }
    }
  }
  throw new Error("The answer was cut short.");
}

async function tryPrompt(event) {
  event.preventDefault();
  for (const id of ["answer", "failure", "speed"]) byId(id).textContent = "";
  answering = new AbortController();
  [byId("send").hidden, byId("stop").hidden] = [true, false];
  const body = JSON.stringify({
    model: byId("chosen").value,
    messages: [{ role: "user", content: byId("prompt").value }],
    max_tokens: MAX_TOKENS,
    stream: true,
  });
  try {
    await readAnswer(await call("../v1/chat/completions", { method: "POST", body, signal: answering.signal }));
  } catch (error) {
    if (error.name !== "AbortError") byId("failure").textContent = error.message;
  }
  [byId("send").hidden, byId("stop").hidden] = [false, true];
}

async function poll() {
  if (!document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

byId("try").onsubmit = tryPrompt;
byId("stop").onclick = () => answering.abort();
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
};
poll();
