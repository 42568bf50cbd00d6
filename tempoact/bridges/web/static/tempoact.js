// tempoact's JavaScript client. tempoact.d.ts describes its interface; all in client/ is private.

import { Controls } from "./client/controls.js";
import { decodesH264 } from "./client/decoder.js";
import { Memory, PictureMemory, megabytes, shrink } from "./client/files.js";
import { Link } from "./client/link.js";
import { Playback } from "./client/playback.js";
import { Requests, TempoactError } from "./client/requests.js";

export { TempoactError };

const STALL_MS = 1000; // without a frame to show
const RETRY_MS = 2000; // when the server is full, or a watched world has yet to come back
const RESENT_BYTES_PER_MS = 200; // a picture goes with every try, so a large one waits longer
const WATCHER_LEAD_MS = 2000; // a watcher with more than this to play skips ahead
const MESSAGES = {
  connecting: "Connecting…",
  loading: "The server is loading its model…",
  ready: "No world is open.",
  opening: "Opening the world…",
  queued: "The server is full. You are in the queue, and start when a place is free.",
  full: "The server is full. Stay here, and you start when a place is free.",
  playing: "",
  paused: "Paused.",
  stalled: "Waiting for the next picture…",
  reconnecting: "The connection was lost. Reconnecting…",
};
const MOVES = {
  handoff: (from, to) => `Moved from ${from} to ${to}, state and all.`,
  replay: (from, to) => `Lost on ${from}, and rebuilt exactly on ${to}.`,
  rebuilt: (_, to) => `Rebuilt on ${to} from its latest moments, so details may differ.`,
  snapshot: (from, to) => `Lost on ${from}, and restored on ${to} from a moment ago.`,
  reopen: (from, to) => `Lost on ${from}, and begun again on ${to}.`,
};

export class Player extends EventTarget {
  #options;
  #link;
  #requests;
  #playback;
  #controls;
  #memory; // of the key that gets the world back
  #picture; // the latest that was given to a model that needs one
  #closing = new AbortController();

  #shown = { state: "connecting", message: MESSAGES.connecting };
  #outage = "connecting"; // the state while there is no connection
  #isFull = false;
  #error; // why nothing more will happen unasked
  #welcome;
  #status; // the bridge's latest about the world
  #reopening; // the options for a world in place of one that is lost
  #watchedAt = -Infinity;
  #triesH264 = true;
  #ticketFault; // why the latest call of `ticket` gave none

  #held = {};
  #applied = {}; // what was held in the latest input that a chunk has applied
  #heldIn = new Map(); // by input, until it is refused or a chunk applies a later one
  #inputId = Date.now(); // chunks that were made for the page before a reload name smaller ones
  #pressedAt = new Map(); // by input, until a frame shows it
  #paused = false;
  #activeAt = 0;
  #startedAt = 0; // since when frames are due
  #hasFrame = false;
  #refusal; // of the latest input
  #figures = { stalls: 0 };

  constructor(url, canvas, options = {}) {
    super();
    const defaults = { autoOpen: true, controls: true, idleS: 6, keyboard: canvas, remember: "" };
    const given = Object.entries(options).filter(([, value]) => value != null);
    const base = new URL(String(url).replace(/\/?$/, "/"), location.href);
    this.#options = { ...defaults, ...Object.fromEntries(given), base };
    this.#playback = new Playback(canvas, (error) => this.#onDecoderError(error));
    this.#controls = new Controls((pressed) => this.#onControls(pressed));
    this.#link = new Link(new URL("play", base), () => this.#greet(), {
      welcome: (message) => this.#onWelcome(message),
      world: (message) => this.#onStatus(message),
      chunk: (message) => this.#onChunk(message),
      piece: (message) => this.#requests.takePiece(message),
      reply: (message) => this.#requests.takeReply(message),
      refused: (message) => this.#onRefused(message),
      ended: (message) => this.#onEnded(message),
      loading: () => this.#onOutage("loading"),
      reconnecting: () => this.#onOutage("reconnecting"),
    });
    this.#requests = new Requests(this.#link);
    this.#listen(canvas);
    requestAnimationFrame(() => this.#paint());
  }

  get state() {
    return this.#shown.state;
  }

  get message() {
    return this.#shown.message;
  }

  get error() {
    return this.#shown.error;
  }

  get server() {
    if (!this.#welcome) return undefined;
    const { name, right, fields, prompt, controls } = this.#welcome;
    return {
      name,
      right,
      controls,
      takesPrompt: fields.includes("prompt"),
      takesImage: fields.includes("image"),
      needsImage: this.#welcome.required_fields.includes("image"),
      examplePrompt: prompt,
      maxPromptCharacters: this.#welcome.max_prompt_characters,
      makesClips: this.#welcome.makes_clips,
      needsTickets: this.#welcome.needs_tickets,
      isDemo: this.#welcome.is_demo,
    };
  }

  get world() {
    if (!this.#status?.session) return undefined;
    const { session, worker, epoch, rate, name, watch, prompt } = this.#status;
    return { session, worker, epoch, rate, name, watchId: watch, prompt: prompt ?? undefined };
  }

  get image() {
    return this.server?.needsImage ? this.#picture.file : undefined;
  }

  get keys() {
    return this.#controls.keys;
  }

  get stats() {
    const [playback, now] = [this.#playback, performance.now()];
    const creditS = playback.creditMs(now) / 1000;
    return { ...this.#figures, framesPerS: playback.framesPerS(now), creditS };
  }

  open({ seed = crypto.getRandomValues(new Uint32Array(1))[0], prompt, image } = {}) {
    return this.#replaceWorld(async () => {
      if (!Number.isSafeInteger(seed)) throw new TempoactError("bad_input", "a seed must be an integer");
      const fault = this.#faultOf(prompt);
      if (fault) throw fault;
      const { max_image_side, max_image_bytes } = this.#welcome;
      const file = image ? await shrink(image, max_image_side, max_image_bytes) : this.image;
      if (image && this.server.needsImage) await this.#picture.keep(file);
      await this.#takePlace("open", { seed, prompt }, file);
      this.#reopening = { seed, prompt, image };
    });
  }

  restore(file) {
    return this.#replaceWorld(async () => {
      const limit = this.#welcome.max_save_bytes;
      if (file.size > limit) {
        const text = `the file has ${megabytes(file.size)}; a save may have ${megabytes(limit)}`;
        throw new TempoactError("too_large", text);
      }
      await this.#takePlace("restore", {}, file);
      this.#reopening = undefined;
    });
  }

  async rewind(seconds = 3) {
    if (!(Number.isFinite(seconds) && seconds > 0)) throw new RangeError("seconds must be positive");
    await this.#ask(() => this.#requests.call("rewind", { seconds }));
  }

  save() {
    return this.#download("save", "application/octet-stream");
  }

  clip() {
    return this.#download("clip", "video/mp4");
  }

  hold(fields) {
    const fault = this.#faultOf(fields.prompt);
    if (fault) return this.#notify("refused", sentence(fault.message), fault.code);
    this.#held = { ...this.#held, ...fields };
    this.#play();
  }

  emit(event) {
    return this.#play([event]);
  }

  press(key) {
    this.#controls.set(key, "caller", true);
  }

  release(key) {
    this.#controls.set(key, "caller", false);
  }

  play() {
    this.#play();
  }

  pause() {
    if (this.#options.watch || this.#paused) return;
    this.#paused = true;
    this.#pressedAt.clear();
    this.#link.send("pause");
    this.#update();
  }

  reconnect() {
    if (this.#closing.signal.aborted) return;
    this.#error = undefined;
    this.#onOutage("connecting");
    this.#link.dial();
  }

  close() {
    this.#link.close();
    this.#closing.abort();
    this.#playback.reset();
    if (this.#memory) this.#memory.value = "";
    this.#picture?.forget();
    this.#end(new TempoactError("closed", "the player is closed"));
  }

  // The connection.

  async #greet() {
    const { token, model, watch } = this.#options;
    return {
      token,
      model,
      watches: Boolean(watch),
      ticket: await this.#getTicket(),
      h264: this.#triesH264 && (await decodesH264()),
    };
  }

  /** The link tries again after a failure, because the site may only be out of reach. */
  async #getTicket() {
    const { ticket } = this.#options;
    try {
      const value = typeof ticket === "function" ? await ticket() : ticket;
      this.#ticketFault = undefined;
      return value;
    } catch (error) {
      this.#ticketFault = `The site gave no ticket (${error?.message ?? error}). Trying again…`;
      throw error;
    }
  }

  async #onWelcome(welcome) {
    const { base, model, remember, watch, autoOpen } = this.#options;
    this.#welcome = welcome;
    const name = JSON.stringify(["tempoact", base, model, welcome.name, remember]);
    const remembers = remember !== false && !watch;
    this.#memory ??= new Memory(remembers && name);
    this.#picture ??= new PictureMemory(remembers && `${name} picture`);
    this.#controls.declare(welcome.controls, welcome.takes_events);
    this.#playback.reset();
    const mayReturn = this.#status && (watch || this.#memory.value);
    this.#status = mayReturn ? { ...this.#status, state: "opening" } : undefined;
    try {
      if (watch) await this.#requests.call("watch", { id: watch });
      else if (this.#memory.value) await this.#requests.call("resume", { key: this.#memory.value });
    } catch (error) {
      if (!this.#goOnWithout(error)) return;
    }
    this.#outage = undefined;
    this.#requests.open();
    const isEmpty = !watch && !this.#memory.value && !this.#requests.count;
    if (isEmpty && (autoOpen || this.#reopening)) this.open(this.#reopening).catch(() => {});
    this.#update();
  }

  /** The world could not be joined. Return whether the connection is still of use. */
  #goOnWithout(error) {
    if (error.code === "disconnected" || this.#error) return false;
    if (this.#options.watch && performance.now() < this.#watchedAt + 1000 * this.#welcome.lease_s) {
      this.#link.dialAfter(RETRY_MS); // after a restart, the player may be slower to return
      return false;
    }
    if (this.#options.watch || error.code === "forbidden") {
      this.#link.close();
      this.#end(error);
      return false;
    }
    this.#memory.value = "";
    this.#status = undefined;
    const mayBegin = !this.server.needsImage || this.image || this.#reopening?.image;
    const sequel = mayBegin && (this.#options.autoOpen || this.#reopening) ? ", so a new one begins" : "";
    this.#notify("lost", `The server no longer had your last world${sequel}.`);
    return true;
  }

  #onOutage(state) {
    if (this.#status && !this.#outage) this.#watchedAt = performance.now();
    this.#outage = this.#welcome || state === "loading" ? state : "connecting";
    this.#requests.interrupt();
    this.#update();
  }

  #onEnded({ code, message }) {
    const mayRenew = typeof this.#options.ticket === "function" && !this.#outage;
    if (code === "forbidden" && mayRenew) this.reconnect();
    else this.#end(new TempoactError(code, message));
  }

  #end(error) {
    this.#error = error;
    this.#outage = "ended";
    this.#requests.interrupt(error);
    this.#update();
  }

  /** Browsers also take back a decoder that a hidden tab has not used for a while. */
  #onDecoderError(error) {
    if (this.#outage) return;
    this.#triesH264 &&= error.name === "QuotaExceededError";
    this.#onOutage("reconnecting");
    this.#link.dialAfter(0);
  }

  // Requests.

  async #ask(work) {
    if (this.#outage === "ended") throw this.#error;
    const done = this.#requests.inTurn(work);
    this.#update();
    return done.finally(() => this.#update());
  }

  /** The bridge checks prompts too, but hangs up on a message that is malformed or huge. */
  #faultOf(prompt) {
    if (prompt == null) return undefined;
    if (typeof prompt !== "string") return new TempoactError("bad_input", "a prompt must be text");
    const most = this.#welcome?.max_prompt_characters ?? Infinity;
    if ([...prompt].length <= most) return undefined;
    return new TempoactError("too_large", `a prompt may have ${most} characters at most`);
  }

  async #download(type, mediaType) {
    return new Blob(await this.#ask(() => this.#requests.call(type)), { type: mediaType });
  }

  /** A refusal leaves the world as it was. Without one, the state says why there is none. */
  #replaceWorld(work) {
    if (this.#outage === "ended") this.reconnect();
    if (!this.#outage) this.#error = undefined;
    return this.#ask(async () => {
      try {
        await work();
      } catch (error) {
        if (!this.#status?.session && error.code !== "disconnected") {
          [this.#status, this.#error] = [undefined, error];
          this.#memory.value = "";
        }
        throw error;
      }
    });
  }

  /** Ask until there is room, and hold no connection meanwhile. No save is sent twice unasked. */
  async #takePlace(type, fields, file) {
    try {
      for (;;) {
        try {
          return await this.#requests.call(type, fields, file, this.#welcome.piece_bytes);
        } catch (error) {
          if (error.code !== "at_capacity" || type === "restore") throw error;
        }
        [this.#isFull, this.#status, this.#memory.value] = [true, undefined, ""];
        this.#onOutage("connecting");
        this.#link.dialAfter(RETRY_MS + (file?.size ?? 0) / RESENT_BYTES_PER_MS);
        await this.#requests.connected;
      }
    } finally {
      this.#isFull = false;
    }
  }

  // The stream.

  #onStatus(status) {
    const before = this.#status;
    this.#status = status;
    if (status.key) this.#memory.value = status.state === "ended" ? "" : status.key;
    if (status.session !== before?.session) {
      this.#playback.reset();
      this.#pressedAt.clear();
      this.#hasFrame = this.#paused = false;
      this.#activeAt = performance.now();
      this.#heldIn.clear();
      delete this.#held.prompt; // the bridge keeps each world's own
      delete this.#applied.prompt;
    } else if (status.epoch !== before?.epoch && status.cause in MOVES) {
      this.#notify(status.cause, MOVES[status.cause](before.worker, status.worker));
    }
    this.#paused ||= status.spent === this.#inputId; // the model waits for the next input
    const isNew = before?.state !== "live" || status.session !== before.session;
    if (isNew || (before.paused && !status.paused && this.#options.watch)) {
      this.#startedAt = performance.now();
    }
    if (document.hidden) this.pause();
    else if (isNew && !this.#paused) this.#sendInput([]);
    this.#update();
  }

  #onChunk(chunk) {
    const [playback, now] = [this.#playback, performance.now()];
    playback.rate = this.#status.rate;
    if (this.#options.watch && playback.creditMs(now) > WATCHER_LEAD_MS) playback.skip();
    const wasFlowing = playback.dryAt > this.#startedAt && !this.#paused;
    if (wasFlowing && now > playback.dryAt + 1000 / playback.rate) this.#figures.stalls += 1;
    playback.add(chunk, now);
    this.#link.send("report", { number: chunk.number, credit_s: playback.creditMs(now) / 1000 });
    const { codec, compute_s: computeS, batch_size: batchSize } = chunk;
    Object.assign(this.#figures, { codec, computeS, batchSize });
    this.#controls.noteApplied(chunk.input);
    this.#applied = this.#heldIn.get(chunk.input) ?? this.#applied;
    for (const input of this.#heldIn.keys()) if (input < chunk.input) this.#heldIn.delete(input);
  }

  #paint() {
    if (this.#closing.signal.aborted) return;
    requestAnimationFrame(() => this.#paint());
    if (this.#options.controls && !this.#options.watch) this.#controls.poll();
    const now = performance.now();
    const frame = this.#playback.draw(now);
    if (frame) this.#onDrawn(frame, now);
    if (this.#controls.isActive || this.#held.keys || !this.#hasFrame) this.#activeAt = now;
    if (now > this.#activeAt + 1000 * this.#options.idleS) this.pause();
    this.#update();
  }

  /** A frame's latency is that of the latest press that it is the first to show. */
  #onDrawn(frame, now) {
    let latencyS;
    for (const [input, pressedAt] of this.#pressedAt) {
      if (input > frame.input) break;
      this.#figures.latencyS = latencyS = (now - pressedAt) / 1000;
      this.#pressedAt.delete(input);
    }
    this.#hasFrame = true;
    this.#dispatch("frame", { latencyS });
  }

  // Inputs.

  #listen(canvas) {
    const { signal } = this.#closing;
    const { watch, controls, keyboard } = this.#options;
    if (watch) return;
    const onVisibility = () => (document.hidden ? this.pause() : this.#play());
    document.addEventListener("visibilitychange", onVisibility, { signal });
    if (!controls) return;
    if (canvas.tabIndex < 0) canvas.tabIndex = 0;
    canvas.style.touchAction = "none";
    this.#controls.listen(canvas, keyboard, signal);
  }

  #onControls(pressed) {
    this.#dispatch("keys");
    if (this.#paused && !pressed.length && !this.#controls.isActive) return;
    const taps = this.#welcome?.takes_events ? pressed.map((keys) => ({ keys })) : [];
    if (this.#play(taps) && pressed.length) this.#pressedAt.set(this.#inputId, this.#activeAt);
  }

  #onRefused({ code, message, input }) {
    const text = (this.#refusal = `The model refused an input: ${message}`);
    this.#pressedAt.clear();
    const hasChanged = this.#takeBack(input);
    this.#controls.noteApplied(this.#inputId);
    if (hasChanged && !this.#paused) this.#sendInput([]); // its keys were refused with it
    this.#notify("refused", text, code);
  }

  /** Undo what was new in a refused input and is still held. Return whether there was any. */
  #takeBack(input) {
    const refused = this.#heldIn.get(input) ?? {};
    this.#heldIn.delete(input);
    const has = (fields, field) => Object.is(fields[field], refused[field]);
    const fields = Object.keys(refused).filter((x) => has(this.#held, x) && !has(this.#applied, x));
    for (const field of fields) {
      if (field in this.#applied) this.#held[field] = this.#applied[field];
      else delete this.#held[field];
    }
    return fields.length > 0;
  }

  /** End a pause, and return whether the input could be sent. */
  #play(events = []) {
    if (this.#options.watch || document.hidden) return false;
    this.#activeAt = performance.now();
    if (this.#paused) this.#startedAt = this.#activeAt;
    this.#paused = false;
    return this.#sendInput(events);
  }

  #sendInput(events) {
    const { watch } = this.#options;
    if (watch || !this.#status?.session || this.#status.state === "ended") return false;
    const value = { ...this.#controls.value, ...this.#held };
    if (!this.#link.send("input", { id: ++this.#inputId, value, events })) return false;
    this.#controls.noteSent(this.#inputId);
    this.#heldIn.set(this.#inputId, { ...this.#held });
    this.#refusal = undefined;
    return true;
  }

  // Telling the caller.

  #update() {
    const next = this.#describe(performance.now());
    next.message ??= next.error ? sentence(next.error.message) : MESSAGES[next.state];
    if (next.state === this.state && next.message === this.message) return;
    this.#shown = next;
    this.#dispatch("state");
  }

  /** The state follows from the facts, so it cannot say "playing" while nothing arrives. */
  #describe(now) {
    const status = this.#status;
    if (this.#error) return { state: "ended", error: this.#error };
    if (this.#isFull) return { state: "full" };
    if (this.#outage) return { state: this.#outage, message: this.#ticketFault };
    const isComing = this.#requests.count || this.#options.watch || this.#memory.value;
    if (!status) return { state: isComing ? "opening" : "ready" };
    if (status.state === "ended" && now >= this.#playback.dryAt) {
      return { state: "ended", error: new TempoactError(status.code, status.message) };
    }
    if (status.state === "queued" || status.state === "opening") return { state: status.state };
    if (this.#options.watch ? status.paused : this.#paused) return { state: "paused" };
    if (now > Math.max(this.#playback.dryAt, this.#startedAt) + STALL_MS) {
      return { state: "stalled", message: this.#refusal };
    }
    return { state: this.#hasFrame ? "playing" : "opening" };
  }

  #notify(kind, message, code) {
    this.#dispatch("notice", { kind, message, code });
  }

  #dispatch(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}

function sentence(text) {
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
}
