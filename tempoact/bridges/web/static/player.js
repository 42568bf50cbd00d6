// The player's view. It uses only the client's public interface, as any site would.

import { dropFromAddress, goTo, offerModels, query, wantedModel } from "./address.js";
import { credentials } from "./credentials.js";
import { byId, make, show, showState } from "./dom.js";
import { forgetOtherWorlds, forgetOutcomes, notify, showBusy } from "./notices.js";
import { Pads } from "./pads.js";
import { Shelf } from "./shelf.js";
import { Player } from "./tempoact.js";

const FIGURES_MS = 100;
const REWIND_S = 3;
const TONES = { playing: "good", paused: "idle", ready: "idle", ended: "bad" }; // others wait
const NOTICE_TONES = { handoff: "good", replay: "good", refused: "bad" };
const WITH_WORLD = ["playing", "paused", "stalled"];
const BAD_FILE_CODES = ["bad_input", "bad_snapshot", "too_large"];

const watch = new URLSearchParams(location.hash.slice(1)).get("watch");
const canvas = byId("screen");
const player = new Player(new URL(".", location.href), canvas, {
  ...credentials,
  watch,
  model: wantedModel(),
  resume: !query.has("seed"),
  autoOpen: false,
  keyboard: window,
});
const pads = new Pads(byId("pads"), player);
if (!watch) new Shelf(player, { resume, remove });

let offered; // the server's description that the page was last set up for
let shownSession;
let shownPicture;
let hasAsked = false;
let lastAttempt = newWorld; // at opening a world, for "Try again"
let mostCreditS = 1;
let showProgress; // of the action under way

document.body.classList.toggle("watching", Boolean(watch));
byId("server-link").hidden = Boolean(credentials.ticket); // a ticket gives no view of it
player.addEventListener("state", onState);
player.addEventListener("notice", ({ detail }) => {
  const worldId = detail.kind === "lost" ? undefined : player.world?.id;
  notify(detail.message, NOTICE_TONES[detail.kind] ?? "wait", { worldId });
});
player.addEventListener("progress", ({ detail }) => showProgress?.(detail.bytes / detail.totalBytes));
player.addEventListener("frame", () => {
  document.body.style.setProperty("--aspect", canvas.width / canvas.height);
});
if (query.has("world") && !watch) resume({ id: query.get("world") }).then(() => dropFromAddress("world"));
onState();
setInterval(showFigures, FIGURES_MS);

function onState() {
  const { state, server, world } = player;
  if (server && JSON.stringify(server) !== offered) offer(server);
  if (!watch) offerModels(player);
  const asks = lacksPicture() && (state === "ready" || BAD_FILE_CODES.includes(player.error?.code));
  if (state === "ready" && !server.takesPrompt && !hasAsked && !asks) return newWorld();
  showState(state, TONES[state] ?? "wait");
  show({ explanation: asks ? askForPicture() : explain(state) });
  byId("curtain").hidden = state === "playing";
  byId("retry").hidden = state !== "ended" || asks;
  if (state === "ended") show({ retry: chooseRetry().label });
  byId("first-picture").hidden = !asks;
  showPicture(player.image);
  const mayOpen = WITH_WORLD.includes(state) || state === "ready" || state === "ended";
  for (const id of ["start", "restore", "next-picture"]) byId(id).disabled = !mayOpen;
  for (const id of ["rewind", "save", "share"]) byId(id).disabled = !WITH_WORLD.includes(state);
  byId("clip").disabled = !(mayOpen && world);
  if (world && world.session !== shownSession) {
    shownSession = world.session;
    forgetOtherWorlds(world.id);
    if (world.prompt !== undefined) byId("prompt").value = world.prompt;
    if (!watch && !world.isKept && server.keptWorlds) {
      notify("The server cannot keep this world, so it ends when you leave it.", "wait", { worldId: world.id });
    }
    showLink();
  }
  const name = watch ? world?.name : server?.name;
  if (watch) show({ title: `Watching ${name || "a player"}` });
  else if (name) show({ title: `${name}’s world` });
}

/** What the button under an ended world does. */
function chooseRetry() {
  const { error, server, world } = player;
  const again = { label: "Try again", act: () => player.reconnect() }; // a ticket may be good by now
  if (watch || !server || error.code === "store_failed") return again;
  if (error.message.includes("another tab")) return { ...again, label: "Play here" };
  if (error.message.includes("as many worlds")) return { label: "Play here", act: takeOver };
  if (error.code === "forbidden" || world?.id) return again;
  return world ? { label: "New world", act: newWorld } : { label: "Try again", act: lastAttempt };
}

async function takeOver() {
  const worlds = await player.worlds().catch(() => []);
  const latest = worlds.find(({ model }) => model === player.model);
  await (latest ? resume(latest) : lastAttempt());
  if (player.error?.message.includes("as many worlds")) notify("Close your other tab first.", "bad");
}

function lacksPicture() {
  const { server, image } = player;
  return !watch && server?.right === "play" && server.needsImage && !image;
}

function askForPicture() {
  const lead = player.error ? player.message : "This world starts from a picture of yours.";
  const ask = player.server.takesPrompt ? "Write a prompt, then choose" : "Choose";
  return `${lead} ${ask} a picture to begin.`;
}

function showPicture(picture) {
  if (picture === shownPicture) return;
  shownPicture = picture;
  byId("picture-field").hidden = !picture;
  if (!picture) return;
  const reader = new FileReader(); // the content security policy allows no blob: address
  reader.onload = () => {
    if (picture === shownPicture) byId("picture").style.backgroundImage = `url("${reader.result}")`;
  };
  reader.readAsDataURL(picture);
}

function explain(state) {
  const { error, message } = player;
  if (state === "ready") return "Set the scene, then choose “New world”.";
  if (state === "paused" && watch) return player.world ? "The player has paused." : message;
  if (state === "paused") return "Paused, so others get the compute. Steer to go on.";
  if (error?.code !== "forbidden" || /as many worlds|'origins'/.test(message)) return message;
  if (credentials.ticket) return `${message} Go back to the site that sent you here.`;
  return `${message} Ask for a link with #token=… or #ticket=… in it.`;
}

function offer(server) {
  const { keys, axes, text } = server.controls;
  offered = JSON.stringify(server);
  pads.offer(keys);
  const moved = (device) => axes.filter((axis) => axis[device] !== null).map((axis) => axis.label);
  const hints = Object.entries({ "Drag the picture": moved("mouse"), Gamepad: moved("gamepad") });
  const told = hints.filter(([, labels]) => labels.length);
  show({ axes: told.map(([device, labels]) => `${device}: ${labels.join(", ")}.`).join(" ") });
  show({ "text-label": text?.label ?? "" });
  byId("text-field").hidden = !text;
  byId("prompt-field").hidden = !server.takesPrompt;
  byId("image-field").hidden = !server.takesImage || server.needsImage;
  byId("recorded").hidden = !server.records;
  byId("demo-note").hidden = !server.isDemo;
  byId("clip").hidden = !server.makesClips;
  byId("prompt").maxLength = byId("text").maxLength = server.maxPromptCharacters;
  byId("prompt").defaultValue = server.examplePrompt;
}

function showFigures() {
  const { framesPerS, creditS, stalls, latencyS, codec, computeS, batchSize } = player.stats;
  const { world } = player;
  mostCreditS = Math.max(mostCreditS, creditS);
  byId("credit-bar").style.width = `${(100 * creditS) / mostCreditS}%`;
  show({
    "frame-rate": framesPerS.toFixed(0),
    credit: Math.floor(creditS * (world?.rate ?? 0)),
    stalls: stalls === 1 ? "1 stall" : `${stalls || "no"} stalls`,
    latency: latencyS === undefined ? "–" : Math.round(1000 * latencyS),
  });
  if (world) {
    show({ worker: world.worker, epoch: `epoch ${world.epoch}`, session: world.session.slice(0, 6) });
  }
  if (codec) {
    show({ codec: codec === "jpeg" ? "JPEG" : "H.264" });
    show({ batch: `${Math.round(1000 * computeS)} ms, batch of ${batchSize}` });
  }
}

/** The focus goes back to the picture, or Space would press the same button again. */
async function attempt(doing, failure, action) {
  canvas.focus({ preventScroll: true });
  try {
    await showBusy(doing, (progress) => {
      showProgress = progress;
      forgetOutcomes();
      return action();
    });
  } catch (error) {
    if (error !== player.error || !isInView(canvas)) notify(`${failure}: ${error.message}.`, "bad");
  }
  showPicture(player.image);
}

function isInView(element) {
  const { top, height } = element.getBoundingClientRect();
  return top + height / 4 > 0;
}

/** The address can fix the next world's seed, as in /?seed=7. */
function newWorld(image = byId("image").files[0]) {
  if (!image && lacksPicture()) return byId("picture-file").click();
  const seed = /^-?\d{1,15}$/.test(query.get("seed")) ? Number(query.get("seed")) : undefined;
  const prompt = player.server?.takesPrompt ? byId("prompt").value : undefined;
  [hasAsked, lastAttempt] = [true, newWorld];
  return attempt("Opening a new world…", "No new world", async () => {
    await player.open({ seed, prompt, image });
    if (!query.has("seed")) return;
    if (seed === undefined) notify("A seed is a whole number of up to 15 digits, so this world has a random one.", "wait");
    dropFromAddress("seed");
  });
}

async function resume({ id, model = player.model }) {
  if (model !== player.model) return goTo({ model, world: id });
  [hasAsked, lastAttempt] = [true, newWorld];
  await attempt("Going back to that world…", "That world did not open", async () => {
    await player.resume(id);
    byId("stage").scrollIntoView({ block: "nearest" });
  });
}

function remove({ id }) {
  return attempt("Deleting…", "Not deleted", () => player.delete(id));
}

async function rewind() {
  const { isAtLimit } = await player.rewind(REWIND_S);
  if (isAtLimit) notify("That is as far back as this world goes.", "good");
}

/** It has no token, and no seed or model either. */
function showLink() {
  byId("link").value = new URL(`${location.pathname}#watch=${player.world.watchId}`, location.href);
}

async function download(making, extension) {
  const href = URL.createObjectURL(await making);
  const time = new Date().toLocaleString("sv").replace(/[ :]/g, "-");
  make("a", { href, download: `world-${time}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function onEnter(field, apply) {
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    canvas.focus({ preventScroll: true }); // so that the keys steer again
    apply(field.value);
  };
}

function onChosen(field, use) {
  field.onchange = () => {
    const [file] = field.files;
    field.value = ""; // so that the same file can be chosen again
    if (file) use(file);
  };
}

byId("start").onclick = () => newWorld();
byId("rewind").onclick = () => attempt("Rewinding…", "No rewind", rewind);
byId("save").onclick = () => attempt("Saving…", "Not saved", () => download(player.save(), "safetensors"));
byId("clip").onclick = () => attempt("Making a clip…", "No clip", () => download(player.clip(), "mp4"));
byId("to-shelf").onclick = () => {
  canvas.focus({ preventScroll: true });
  byId("shelf").scrollIntoView({ block: "center" });
};
byId("restore").onclick = () => byId("save-file").click();
byId("first-picture").onclick = byId("next-picture").onclick = () => byId("picture-file").click();

byId("retry").onclick = () => chooseRetry().act();

byId("revoke").onclick = () =>
  attempt("Revoking…", "Not revoked", async () => {
    await player.revoke();
    showLink();
    notify("The old link no longer works. Share gives the new one.", "good");
  });

// A button that has opened a chooser keeps the focus, if nothing is chosen.
addEventListener("cancel", () => canvas.focus({ preventScroll: true }), { capture: true });

onChosen(byId("picture-file"), newWorld);

onChosen(byId("save-file"), (file) => {
  lastAttempt = () => attempt(`Opening ${file.name}…`, `${file.name} was not opened`, () => player.restore(file));
  lastAttempt();
});

byId("image").onchange = ({ target }) => {
  byId("remove-image").hidden = !target.files.length;
  canvas.focus({ preventScroll: true });
};

byId("remove-image").onclick = () => {
  byId("image").value = "";
  byId("image").dispatchEvent(new Event("change"));
};

byId("share").onclick = async () => {
  const link = byId("link");
  showLink();
  forgetOutcomes();
  byId("link-field").hidden = false;
  byId("ticket-note").hidden = !player.server.needsTickets;
  canvas.focus({ preventScroll: true });
  try {
    await navigator.clipboard.writeText(link.value);
    notify("The link to watch is copied.", "good");
  } catch {
    link.select(); // over plain HTTP there is no clipboard
    notify("The link to watch is selected, for you to copy.", "good");
  }
};

onEnter(byId("prompt"), (prompt) => {
  if (!WITH_WORLD.includes(player.state)) return byId("start").click();
  forgetOutcomes();
  notify(`Prompt: ${prompt.slice(0, 200)}`, "good");
  player.hold({ prompt });
});

onEnter(byId("text"), (text) => {
  const { field, label } = player.server.controls.text;
  forgetOutcomes();
  player.hold({ [field]: text });
  notify(`${label}: ${text.slice(0, 200) || "none"}`, "good");
});
