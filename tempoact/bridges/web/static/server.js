// The server's view: for each model a card for each worker, and on that a tile for each session.

import { Batches, sum } from "./batches.js";
import { Link } from "./client/link.js";
import { credentials, keepToken } from "./credentials.js";
import { Details } from "./details.js";
import { byId, count, instantiate, setText, show, showState } from "./dom.js";
import { Incidents } from "./incidents.js";
import { notify, withdraw } from "./notices.js";

const WORKER_TONES = { ready: "good", loading: "wait", draining: "wait", down: "bad" };
const GLIDE_MS = matchMedia("(prefers-reduced-motion: reduce)").matches ? 0 : 500;
const MOST_AGE_MS = 2000; // of what the page calls live

const pools = new Map(); // by model: { element, name }
const cards = new Map(); // by worker: { element, batches }
const tiles = new Map(); // by session: { element }
const incidents = new Incidents();
const details = new Details((session, worker) => command("migrate", { session, worker }));
let welcome;
let hasSignedIn = false; // with the form
let askedAt; // when the last status was seen, which asks for the next
let ageing;
let commands = { sent: 0, arrived: 0 }; // on this socket

if (credentials.token) keepToken(credentials.token);
showState("connecting", "wait");
const link = new Link(new URL("watch", location.href), () => credentials, {
  welcome: onWelcome,
  status: onStatus,
  refused: ({ message }) => showFailure(`That failed: ${message}.`),
  loading: () => onOffline("loading", "wait"),
  reconnecting: () => onOffline("reconnecting", "wait"),
  ended({ code, message }) {
    onOffline("ended", "bad");
    const forbidden = code === "forbidden";
    const problem = forbidden ? "This page needs a token" : "This page has stopped";
    show({ problem, cause: message, right: "A player's token or an operator's" });
    byId("ended").hidden = false;
    byId("sign-in").hidden = !forbidden;
  },
});

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  keepToken(byId("token").value.trim());
  event.target.reset();
  hasSignedIn = true;
  onOffline("connecting", "wait");
  link.dial();
};

function command(type, fields) {
  withdraw("command");
  if (link.send(type, fields)) commands.sent++;
  else showFailure("That was not sent, because the page is not connected.");
}

function showFailure(text) {
  if (!details.fail(text)) notify(text, "bad", { topic: "command" });
}

function onOffline(state, tone) {
  clearTimeout(ageing);
  showState(state, tone);
  if (commands.sent > commands.arrived) {
    showFailure("The connection broke, and your last command may not have arrived.");
  }
  commands = { sent: 0, arrived: 0 };
}

function onWelcome(message) {
  welcome = message;
  askedAt = performance.now();
  byId("ended").hidden = true;
  byId("sign-in").hidden = welcome.operator;
  const why = hasSignedIn
    ? "That is not the server's operator_token."
    : "Controls, labels and pictures need an operator's token.";
  show({ right: `Watching only. ${why}` });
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

function showStatus(status) {
  const { time_s, models, workers, counters } = status;
  if (incidents.note(status)) for (const views of [pools, cards]) keepOnly(views, []);
  keepOnly(pools, models, newPool);
  keepOnly(cards, workers, newCard);
  const sessions = status.sessions.map((each) => ({ ...each, modelName: pools.get(each.model).name }));
  keepOnly(tiles, sessions, newTile);
  for (const worker of workers) showWorker(worker, time_s);
  for (const session of sessions) showSession(session);
  for (const model of models) showPool(model, sessions);
  details.update(sessions);
  for (const button of document.querySelectorAll("button.operator")) button.disabled = !welcome.operator;
  const chunksPerS = sum([...cards.values()].map((card) => card.batches.averages.chunksPerS));
  const queued = countIn("queued", sessions);
  show({
    sessions: sessions.length - queued,
    capacity: sum(models.map((model) => model.capacity)),
    active: countIn("active", sessions),
    queued: queued ? `, ${queued} queued` : "",
    "chunk-rate": chunksPerS.toFixed(0),
    misses: counters.deadline_misses ?? 0,
    handoffs: counters.handoffs ?? 0,
    recoveries: counters.recoveries ?? 0,
    hint: welcome.operator ? hint(workers, sessions) : "",
  });
}

function countIn(state, sessions) {
  return sessions.filter((session) => session.state === state).length;
}

function hint(workers, sessions) {
  if (!sessions.length) return "Nobody is playing yet. Add some players, or open the Play view.";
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
  for (const record of records) if (!views.has(record.id)) views.set(record.id, create(record));
}

function newPool({ id, name }) {
  const element = byId("models").appendChild(instantiate("model-template", id));
  setText(element.querySelector("h2"), name);
  for (const button of element.querySelectorAll("[data-change]")) {
    button.onclick = () => command("simulate", { change: Number(button.dataset.change), model: id });
  }
  return { element, name };
}

function newCard({ id }) {
  const element = instantiate("worker-template", id);
  setText(element.querySelector("h3"), `Worker ${id}`);
  return { element, batches: new Batches() };
}

function newTile({ id }) {
  return { element: instantiate("session-template", id) };
}

function showPool({ id, policy, capacity, queue_limit, simulated, waiting }, allSessions) {
  const part = (selector) => pools.get(id).element.querySelector(selector);
  const sessions = allSessions.filter((session) => session.model === id);
  const queued = countIn("queued", sessions);
  const queue = queue_limit ? `${queued} of ${queue_limit} in the queue` : "no queue";
  setText(part(".places"), `${sessions.length - queued} of ${count(capacity, "place")}, ${queue}`);
  setText(part(".policy"), `${policy} policy`);
  setText(part(".simulated"), `${simulated} simulated${waiting ? `, ${waiting} waiting` : ""}`);
  part(".unplaced").hidden = !part(".unplaced .tile");
}

function showWorker(worker, timeS) {
  const [{ element, batches }, pool] = [cards.get(worker.id), pools.get(worker.model)];
  const part = (selector) => element.querySelector(selector);
  if (!pool.element.contains(element)) pool.element.querySelector(".workers").append(element);
  batches.add(timeS, worker);
  batches.draw(part("canvas"));
  const { busyShare, meanSize } = batches.averages;
  setText(part(".summary"), `${Math.round(100 * busyShare)}% busy · mean ${meanSize.toFixed(1)}`);
  const where = [pool.name, worker.device, worker.pid && `pid ${worker.pid}`];
  setText(part(".where"), where.filter(Boolean).join(" · "));
  setText(part(".pill"), worker.state);
  part(".pill").dataset.tone = WORKER_TONES[worker.state] ?? "idle";
  const undo = worker.state === "draining" || worker.state === "drained";
  setText(part(".drain"), undo ? "Undo drain" : "Drain");
  // The second click of a double one would find the opposite command there.
  part(".drain").onclick = (event) => event.detail < 2 && command("drain", { worker: worker.id, undo });
}

function showSession(session) {
  const { id, label, model, modelName, worker, state, player, preview } = session;
  const { element } = tiles.get(id);
  Object.assign(element.dataset, { state, player });
  element.onclick = () => details.open(session, element);
  setText(element.querySelector(".name"), label || id.slice(0, 6));
  setText(element.querySelector(".of"), modelName);
  setText(element.querySelector(".doing"), state === "active" ? player : state);
  if (preview) {
    // Sessions take turns to have one, so a tile keeps its last.
    const src = `data:image/jpeg;base64,${preview}`;
    Object.assign(element.querySelector("img"), { src, hidden: false });
  }
  const holder = cards.get(worker)?.element ?? pools.get(model).element.querySelector(".unplaced");
  const home = holder.querySelector(".tiles");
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
