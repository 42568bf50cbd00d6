// The player's view: keys go up, chunks come down, and each chunk is answered with the credit.

import { byId, notify, show, showState } from "./dom.js";
import { Keys } from "./keys.js";
import { Link } from "./link.js";
import { Playback } from "./playback.js";

const IDLE_MS = 6000; // the world goes on for this long after the last key

// Each state's tone, and what it says over the picture.
const STATES = {
  connecting: ["wait", "Connecting…"],
  loading: ["wait", "The server is loading its model…"],
  ready: ["idle", "Set the scene, then choose “New world”."],
  opening: ["wait", "Opening your world…"],
  queued: ["wait", "The server is full. You are in the queue, and start when a place is free."],
  playing: ["good", ""],
  paused: ["idle", "Paused, so others get the compute. Press W to walk on."],
  reconnecting: ["wait", "The connection was lost. Reconnecting…"],
  ended: ["bad", ""],
};
const MOVES = {
  handoff: (from, to) => `Moved from ${from} to ${to}, state and all.`,
  replay: (from, to) => `Lost on ${from}, and rebuilt exactly on ${to}.`,
  rebuilt: (_, to) => `Rebuilt on ${to} from its latest moments, so details may differ.`,
  snapshot: (from, to) => `Lost on ${from}, and restored on ${to} from a moment ago.`,
  reopen: (from, to) => `Lost on ${from}, and begun again on ${to}.`,
};

const pads = document.querySelectorAll("[data-key]");
const playback = new Playback(byId("screen"));
const keys = new Keys(pads, onKeys);

let state;
let welcome; // what the model takes
let world; // what the session is opened with
let owner; // the latest "assigned"
let prompt;
let lastInput = 0;
let activeAt = 0;
let timedPress; // { input, at }, until a frame shows it
let flowing = false; // a chunk has come since the last pause, so the next one can be late
let chunkFrames = 1;
let stalls = 0;

setState("connecting");
const link = new Link("play", {
  welcome: onWelcome,
  assigned: onAssigned,
  chunk: onChunk,
  opening: () => setState("opening"),
  queued: () => setState("queued"),
  loading: () => setState("loading"),
  detached: () => setState("reconnecting"),
  reconnecting: () => setState("reconnecting"),
  ended: ({ message }) => setState("ended", `Ended: ${message}.`),
  refused({ message }) {
    notify(`The model refused an input: ${message}`, "bad");
    keys.noteApplied(lastInput);
  },
});

function setState(next, text) {
  const [tone, usualText] = STATES[next];
  state = next;
  showState(state, tone);
  show({ curtain: text ?? usualText });
  byId("curtain").hidden = state === "playing";
}

function onWelcome(message) {
  const [takesPrompt, takesImage] = ["prompt", "image"].map((key) => message.fields.includes(key));
  welcome = message;
  byId("prompt-field").hidden = !takesPrompt;
  byId("image-field").hidden = !takesImage;
  byId("prompt").maxLength = welcome.max_prompt_characters;
  byId("prompt").defaultValue = welcome.prompt;
  if (!takesPrompt) world ??= { seed: pickSeed() }; // an image is optional, so it is not waited for
  if (world) link.send("open", { ...world, prompt, ticket: owner?.ticket });
  setState(world ? "opening" : "ready");
}

function onAssigned(message) {
  if (owner && owner.session !== message.session) {
    notify("The session was gone, so your world began again.", "wait");
  } else if (owner && owner.epoch !== message.epoch && message.cause in MOVES) {
    notify(MOVES[message.cause](owner.worker, message.worker), "good");
  }
  owner = message;
  playback.rate = owner.rate;
  show({ worker: owner.worker, epoch: `epoch ${owner.epoch}`, session: owner.session.slice(0, 6) });
  if (!isLive()) {
    setState("paused");
    steer();
  }
}

function onChunk(chunk) {
  const now = performance.now();
  const lateMs = playback.add(chunk, now);
  link.send("report", { index: chunk.index, credit_s: playback.creditMs(now) / 1000 });
  if (flowing && lateMs > 1000 / playback.rate) {
    stalls += 1;
    show({ stalls: stalls === 1 ? "1 stall" : `${stalls} stalls` });
  }
  flowing = state === "playing";
  chunkFrames = chunk.files.length;
  show({ batch: `${Math.round(1000 * chunk.compute_s)} ms, in a batch of ${chunk.batch_size}` });
  keys.noteApplied(chunk.input);
  if (!keys.text && now > activeAt + IDLE_MS) pause();
}

function onKeys(pressed) {
  for (const pad of pads) pad.classList.toggle("down", keys.text.includes(pad.dataset.key));
  if (!pressed && state !== "playing") return;
  if (steer() && pressed) timedPress ??= { input: lastInput, at: activeAt };
}

function isLive() {
  return state === "playing" || state === "paused";
}

/** Send the keys in force, which also ends a pause. Return whether that was possible. */
function steer() {
  if (!isLive() || document.hidden) return false;
  link.send("input", { id: ++lastInput, keys: keys.text, prompt });
  keys.noteSent(lastInput);
  activeAt = performance.now();
  flowing &&= state === "playing";
  setState("playing");
  return true;
}

function pause() {
  if (state !== "playing") return;
  link.send("pause");
  timedPress = undefined;
  setState("paused");
}

/** The address can fix the first world's seed, as in /?seed=7. */
function pickSeed() {
  const asked = new URLSearchParams(location.search).get("seed");
  const isFixed = !world && /^\d{1,15}$/.test(asked);
  return isFixed ? Number(asked) : crypto.getRandomValues(new Uint32Array(1))[0];
}

/** Whatever the browser can read becomes a JPEG file that is small enough to upload. */
async function shrink(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, welcome.max_image_side / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((x) => Math.round(x * scale) || 1);
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.8).split(",")[1];
}

byId("setup").onsubmit = async (event) => {
  event.preventDefault();
  const [file] = byId("image").files;
  try {
    if (welcome) world = { seed: pickSeed(), image: file && (await shrink(file)) };
  } catch {
    return notify(`${file.name} is not an image that this browser can read.`, "bad");
  }
  if (welcome?.fields.includes("prompt")) prompt = byId("prompt").value.toWellFormed();
  owner = timedPress = undefined;
  playback.clear();
  setState("connecting");
  link.dial();
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.blur(); // so that the keys steer again
  prompt = event.target.value.toWellFormed();
  if (steer()) notify(`Prompt: ${prompt.slice(0, 200)}`, "good");
  else if (state === "ready") byId("setup").requestSubmit();
};

document.onvisibilitychange = () => (document.hidden ? pause() : steer());

requestAnimationFrame(function paint() {
  const now = performance.now();
  if (playback.draw(now)?.input >= timedPress?.input) {
    show({ latency: Math.round(now - timedPress.at) });
    timedPress = undefined;
  }
  const credit = Math.floor((playback.creditMs(now) * playback.rate) / 1000);
  show({ "frame-rate": playback.framesPerS(now).toFixed(0), credit });
  byId("credit-bar").style.width = `${Math.min(100, (100 * credit) / (2 * chunkFrames))}%`;
  requestAnimationFrame(paint);
});
