// The server's view: a card for each worker, and on it a tile for each session.

import { Batches, sum } from "./batches.js";
import { Link } from "./client/link.js";
import { byId, credentials, notify, setText, show, showState } from "./dom.js";

const WORKER_TONES = { ready: "good", loading: "wait", draining: "wait", down: "bad" };
const GLIDE_MS = matchMedia("(prefers-reduced-motion: reduce)").matches ? 0 : 500;
const MOST_AGE_MS = 2000; // of what the page calls live

const cards = new Map(); // by worker: { element, batches }
const tiles = new Map(); // by session: { element }
let welcome;
let selected; // the session that "Move here" moves
let failures;
let askedAt; // when the last status was seen, which asks for the next
let ageing;
let commands = { sent: 0, arrived: 0 }; // on this socket

showState("connecting", "wait");
const link = new Link(new URL("watch", location.href), () => credentials, {
  welcome: onWelcome,
  status: onStatus,
  refused: ({ message }) => notify(message, "bad"),
  loading: () => onOffline("loading", "wait"),
  reconnecting: () => onOffline("reconnecting", "wait"),
  ended({ code, message }) {
    onOffline("ended", "bad");
    const forbidden = code === "forbidden";
    show({ problem: forbidden ? "This page needs a token" : "This page has stopped", cause: message });
    byId("ended").hidden = false;
    byId("sign-in").hidden = !forbidden;
  },
});

for (const button of document.querySelectorAll("[data-change]")) {
  button.onclick = () => command("simulate", { change: Number(button.dataset.change) });
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  location.hash = new URLSearchParams({ token: byId("token").value.trim() });
};

function command(type, fields) {
  if (link.send(type, fields)) commands.sent++;
  else notify("That was not sent, because the page is not connected.", "bad");
}

function onOffline(state, tone) {
  clearTimeout(ageing);
  showState(state, tone);
  if (commands.sent > commands.arrived) {
    notify("The connection broke, and your last command may not have arrived.", "bad");
  }
  commands = { sent: 0, arrived: 0 };
}

function onWelcome(message) {
  welcome = message;
  askedAt = performance.now();
  show({ about: `${welcome.model} · ${welcome.policy} policy`, capacity: welcome.max_sessions });
}

/** A status is no older than the request for it, so no clocks need to agree. */
function onStatus(status) {
  const freshMs = askedAt + MOST_AGE_MS - performance.now();
  if (freshMs > 0) showState("live", "good");
  clearTimeout(ageing);
  ageing = setTimeout(() => showState("delayed", "wait"), freshMs);
  commands.arrived = status.commands;
  showStatus(status);
  askedAt = performance.now();
  link.send("seen");
}

function showStatus({ time_s, workers, sessions, counters, simulated, waiting }) {
  keepOnly(cards, workers, newCard);
  keepOnly(tiles, sessions, newTile);
  const choice = sessions.find((session) => session.id === selected);
  for (const worker of workers) showWorker(worker, time_s, choice);
  for (const session of sessions) showSession(session);
  byId("unplaced").hidden = !byId("unplaced").querySelector(".tile");
  for (const button of document.querySelectorAll("button.operator, .tile")) {
    button.disabled = !welcome.operator;
  }
  if (counters.worker_failures > failures) {
    notify("A worker failed. Its sessions are being rebuilt.", "bad");
  }
  failures = counters.worker_failures ?? 0;
  const chunksPerS = sum([...cards.values()].map((card) => card.batches.averages.chunksPerS));
  show({
    sessions: sessions.length,
    active: sessions.filter((session) => session.state === "active").length,
    "chunk-rate": chunksPerS.toFixed(0),
    misses: counters.deadline_misses ?? 0,
    handoffs: counters.handoffs ?? 0,
    recoveries: counters.recoveries ?? 0,
    simulated: count(simulated, "simulated player") + (waiting ? `, ${waiting} waiting` : ""),
    hint: hint(workers, sessions, choice),
  });
}

function count(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

function hint(workers, sessions, choice) {
  if (!welcome.operator) return "Watching only. Controls and pictures need an operator's token.";
  if (!sessions.length) return "Nobody is playing yet. Add some players, or open the Play view.";
  if (choice) return "Now choose “Move here” on another worker.";
  // A worker that joined from elsewhere has a process id that means something else here.
  const victim = workers.find((worker) => worker.state === "ready" && /^w\d+$/.test(worker.id));
  if (!victim || welcome.isolation !== "process") return "Click a session to move it.";
  return `Click a session to move it, or crash a worker: kill -9 ${victim.pid}`;
}

/** Elements live as long as what they show, so that focus and clicks survive each status. */
function keepOnly(views, records, create) {
  const ids = new Set(records.map((record) => record.id));
  for (const [id, { element }] of views) {
    if (ids.has(id)) continue;
    element.remove();
    views.delete(id);
  }
  for (const id of ids) if (!views.has(id)) views.set(id, create(id));
}

function instantiate(template, id) {
  const element = byId(template).content.firstElementChild.cloneNode(true);
  element.dataset.id = id;
  return element;
}

function newCard(id) {
  const element = byId("workers").appendChild(instantiate("worker-template", id));
  setText(element.querySelector("h2"), `Worker ${id}`);
  element.querySelector(".move").onclick = () => {
    command("migrate", { session: selected, worker: id });
    selected = undefined;
  };
  return { element, batches: new Batches() };
}

function newTile(id) {
  const element = instantiate("session-template", id);
  setText(element.querySelector("code"), id.slice(0, 6));
  element.onclick = () => (selected = selected === id ? undefined : id);
  return { element };
}

function showWorker(worker, timeS, choice) {
  const { element, batches } = cards.get(worker.id);
  const part = (selector) => element.querySelector(selector);
  batches.add(timeS, worker);
  batches.draw(part("canvas"));
  const { busyShare, meanSize } = batches.averages;
  setText(part(".summary"), `${Math.round(100 * busyShare)}% busy · mean ${meanSize.toFixed(1)}`);
  const where = [worker.device, worker.pid && `pid ${worker.pid}`];
  setText(part(".where"), where.filter(Boolean).join(" · "));
  setText(part(".pill"), worker.state);
  part(".pill").dataset.tone = WORKER_TONES[worker.state] ?? "idle";
  const undo = worker.state === "draining" || worker.state === "drained";
  setText(part(".drain"), undo ? "Undo drain" : "Drain");
  part(".drain").onclick = () => command("drain", { worker: worker.id, undo });
  part(".move").hidden = !choice || choice.worker === worker.id || worker.state !== "ready";
}

function showSession({ id, worker, state, player, preview, epoch, next_index }) {
  const { element } = tiles.get(id);
  Object.assign(element.dataset, { state, player });
  element.title = `${id}: ${player}, ${state}, epoch ${epoch}, ${count(next_index, "chunk")}`;
  element.ariaPressed = id === selected;
  setText(element.querySelector("small"), state === "active" ? player : state);
  if (preview) {
    // Sessions take turns to have one, so a tile keeps its last.
    const src = `data:image/jpeg;base64,${preview}`;
    Object.assign(element.querySelector("img"), { src, hidden: false });
  }
  const home = (cards.get(worker)?.element ?? byId("unplaced")).querySelector(".tiles");
  if (element.parentElement !== home) glide(element, home);
}

function glide(element, home) {
  const from = element.getBoundingClientRect();
  home.append(element);
  const to = element.getBoundingClientRect();
  if (!from.width || !to.width) return;
  const offset = `${from.x - to.x}px ${from.y - to.y}px`;
  element.animate({ translate: [offset, "0 0"] }, { duration: GLIDE_MS, easing: "ease-in-out" });
}
