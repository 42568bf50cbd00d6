// tempoact's JavaScript client. tempoact.d.ts describes its interface; all in client/ is private.

import { decodesH264 } from "./client/decoder.js";
import { readSave, shrink } from "./client/files.js";
import { Link } from "./client/link.js";
import { Identity, Memory, PictureMemory, randomId } from "./client/memory.js";
import { Requests, TempoactError, sleep } from "./client/requests.js";
import { Stream } from "./client/stream.js";
import { Tickets } from "./client/tickets.js";
import { MESSAGES, MOVES, RETURNS, sentence } from "./client/words.js";
import { describeKept, describeLoss, describeServer, describeWorld } from "./client/words.js";

export { TempoactError };

const RETRY_MS = 2000; // when the server is full, or a watched world has yet to come back
const RESENT_BYTES_PER_MS = 200; // a picture goes with every try, so a large one waits longer
const WORLD_ID = /^[0-9a-f]{16}$/;
const PASSING_CODES = ["at_capacity", "busy", "disconnected", "loading", "timeout"]; // of a return

export class Player extends EventTarget {
  #options;
  #link;
  #requests;
  #stream;
  #tickets;
  #identity;
  #memory; // of this tab's world
  #announced; // the session and epoch whose cause this tab has been told
  #picture; // the latest that was given to a model that needs one
  #closing = new AbortController();

  #shown = { state: "connecting", message: MESSAGES.connecting };
  #outage = "connecting"; // the state while there is no connection
  #isFull = false;
  #isAway = false; // the player that it watches
  #error; // why nothing more will happen unasked
  #models = { names: [] };
  #welcome;
  #status; // the bridge's latest about the world
  #isEntering = false; // the bridge has a world for it, and has yet to describe that
  #changes = 0; // requests for another world that are waiting or under way
  #hasReturned = false; // or has found nothing to return to
  #insists = false; // on its world, though another tab has that
  #reopening; // the options for a world in place of one that is lost
  #triesH264 = true;

  constructor(url, canvas, options = {}) {
    super();
    const defaults = { autoOpen: true, resume: true, controls: true, idleS: 6, keyboard: canvas, remember: "" };
    const given = Object.entries(options).filter(([, value]) => value != null);
    const base = new URL(String(url).replace(/\/?$/, "/"), location.href);
    const { watch, remember, ticket } = (this.#options = { ...defaults, ...Object.fromEntries(given), base });
    this.#identity = new Identity(base, !watch && remember, this.#closing.signal);
    this.#tickets = new Tickets(ticket);
    this.#link = new Link(new URL("play", base), (signal) => this.#greet(signal), {
      models: (message) => (this.#models = message),
      welcome: (message) => this.#onWelcome(message),
      world: (message) => this.#onStatus(message),
      chunk: (message) => this.#stream.takeChunk(message),
      got: (message) => this.#requests.takeGot(message),
      piece: (message) => this.#requests.takePiece(message),
      reply: (message) => this.#requests.takeReply(message),
      refused: (message) => this.#stream.takeRefusal(message),
      ended: (message) => this.#onEnded(message),
      loading: () => this.#onOutage("loading"),
      reconnecting: () => this.#onOutage("reconnecting"),
    });
    this.#requests = new Requests(this.#link, (bytes, totalBytes) => {
      this.#dispatch("progress", { bytes, totalBytes });
    });
    this.#stream = new Stream(canvas, this.#options, this.#link, {
      status: () => this.#status,
      update: () => this.#update(),
      dispatch: (type, detail) => this.#dispatch(type, detail),
      onDecoderError: (error) => this.#onDecoderError(error),
      signal: this.#closing.signal,
    });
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

  get model() {
    return this.#models.chosen;
  }

  get models() {
    return [...this.#models.names];
  }

  get server() {
    return this.#welcome && describeServer(this.#welcome, this.#identity.lasts);
  }

  get world() {
    return this.#status?.session ? describeWorld(this.#status) : undefined;
  }

  get image() {
    return this.server?.needsImage ? this.#picture.file : undefined;
  }

  get keys() {
    return this.#stream.controls.keys;
  }

  get stats() {
    return this.#stream.stats;
  }

  open({ seed = crypto.getRandomValues(new Uint32Array(1))[0], prompt, image } = {}) {
    return this.#replaceWorld(async () => {
      if (!Number.isSafeInteger(seed)) throw new TempoactError("bad_input", "a seed must be an integer");
      const fault = this.#faultOf(prompt);
      if (fault) throw fault;
      const { max_image_side, max_image_bytes } = this.#welcome;
      const file = image ? await shrink(image, max_image_side, max_image_bytes) : this.image;
      if (image && this.server.needsImage) await this.#picture.keep(file);
      await this.#takePlace("open", { world: randomId(8), seed, prompt }, file);
      this.#reopening = { seed, prompt, image };
    });
  }

  restore(file) {
    return this.#replaceWorld(async () => {
      const save = await readSave(file, this.#welcome.max_save_bytes);
      await this.#requests.call("restore", { world: randomId(8) }, save);
      this.#reopening = undefined;
    });
  }

  resume(id) {
    return this.#replaceWorld(async () => {
      await this.#takePlace("resume", { world: checkId(id) });
      this.#reopening = undefined;
      this.#stream.play();
    });
  }

  async rewind(seconds = 3) {
    if (!(Number.isFinite(seconds) && seconds > 0)) throw new RangeError("seconds must be positive");
    const reply = await this.#call("rewind", { world: randomId(8), seconds });
    return { isAtLimit: reply.is_at_limit ?? false };
  }

  async worlds() {
    return (await this.#call("worlds")).worlds.map(describeKept);
  }

  async delete(id) {
    await this.#call("delete", { world: checkId(id) }).catch((error) => {
      if (!(error.wasRepeated && error.code === "unknown_session")) throw error;
    });
  }

  async revoke() {
    const { watch } = await this.#call("revoke");
    if (this.#status) this.#status = { ...this.#status, watch };
    return watch;
  }

  async save() {
    return new Blob((await this.#call("save")).pieces, { type: "application/octet-stream" });
  }

  async clip() {
    return new Blob((await this.#call("clip")).pieces, { type: "video/mp4" });
  }

  hold(fields) {
    const fault = this.#faultOf(fields.prompt);
    if (fault) return this.#notify("refused", sentence(fault.message), fault.code);
    this.#stream.held.add(fields);
    this.#stream.play();
  }

  emit(event) {
    return this.#stream.play([event]);
  }

  press(key) {
    this.#stream.controls.set(key, "caller", true);
  }

  release(key) {
    this.#stream.controls.set(key, "caller", false);
  }

  play() {
    this.#stream.play();
  }

  pause() {
    this.#stream.pause();
  }

  reconnect() {
    this.#insists = true;
    this.#redial();
  }

  close() {
    this.#link.close();
    this.#closing.abort();
    this.#stream.playback.reset();
    if (this.#memory) this.#memory.value = "";
    this.#picture?.forget();
    this.#end(new TempoactError("closed", "the player is closed"));
  }

  // The connection.

  async #greet(signal) {
    const { token, model, watch, remember } = this.#options;
    const ticket = await this.#tickets.get(signal);
    const h264 = this.#triesH264 && (await decodesH264());
    return { token, model, watch, ticket, h264, slot: String(remember), ...this.#identity.hello };
  }

  #redial() {
    if (this.#closing.signal.aborted) return;
    this.#error = undefined;
    this.#onOutage("connecting");
    this.#link.dial();
  }

  async #onWelcome(welcome) {
    const { base, remember, watch, autoOpen } = this.#options;
    this.#welcome = this.#requests.limits = welcome;
    const name = JSON.stringify(["tempoact", base, this.model, welcome.name, remember]);
    const remembers = remember !== false && !watch;
    this.#memory ??= new Memory(remembers && name);
    this.#announced ??= new Memory(remembers && `${name} epoch`);
    this.#picture ??= new PictureMemory(remembers && `${name} picture`);
    this.#stream.controls.declare(welcome.controls, welcome.takes_events);
    this.#stream.playback.reset();
    const prompt = this.#status?.prompt ?? this.#reopening?.prompt;
    const mayReturn = this.#status && (watch || this.#status.key);
    // A new connection must not begin a world in place of one that was deleted or has finished.
    const isOver = !mayReturn && !this.#insists && this.#status?.session && this.#status.state === "ended";
    if (!isOver) this.#status = mayReturn ? { ...this.#status, state: "opening" } : undefined;
    let hasWorld = false;
    try {
      hasWorld = await (watch ? this.#join() : this.#return());
    } catch (error) {
      if (!this.#goOnWithout(error)) return;
    }
    this.#outage = undefined;
    this.#hasReturned = true;
    this.#insists = false;
    if (!this.#changes || hasWorld) this.#isFull = false;
    if (!hasWorld && !isOver) this.#status = undefined;
    this.#isEntering = hasWorld;
    this.#requests.open();
    const isEmpty = !hasWorld && !isOver && !this.#changes && !this.#error;
    if (isEmpty && (autoOpen || this.#reopening)) this.open({ ...this.#reopening, prompt }).catch(() => {});
    this.#update();
  }

  /** Go back to this tab's world, or else to the player's latest. Returns whether there is one. */
  async #return() {
    const { resume, remember } = this.#options;
    if (!this.#hasReturned && !resume) this.#memory.value = "";
    const world = this.#status?.key || this.#memory.value || undefined;
    if (world) checkId(world);
    else if (this.#hasReturned || this.#changes || !resume || remember === false) return false;
    const type = world && this.#insists ? "resume" : "return";
    const { outcome = "entered" } = await this.#requests.callOnce(type, { world });
    if (outcome === "elsewhere" && this.#hasReturned && !this.#changes) {
      this.#error = new TempoactError("closed", "this world is being played in another tab");
    } else if (outcome !== "entered") {
      this.#memory.value = "";
    }
    return outcome === "entered";
  }

  /** While the player is away, it shows the world's last picture and asks again. */
  async #join() {
    const welcome = this.#welcome;
    const { is_away: isAway = false, picture } = await this.#requests.callOnce("watch");
    this.#isAway = isAway;
    if (!isAway) return true;
    this.#status = undefined;
    if (picture) this.#stream.playback.drawStill(picture);
    sleep(RETRY_MS).then(async () => {
      if (welcome !== this.#welcome || this.#outage) return;
      await this.#requests.inTurn(() => this.#isAway && this.#join()).catch((x) => this.#goOnWithout(x));
    });
    return true;
  }

  /** The world could not be joined. Return whether the connection is still of use. */
  #goOnWithout(error) {
    const { watch, autoOpen } = this.#options;
    if (this.#outage === "ended") return false;
    if (PASSING_CODES.includes(error.code) && !(watch && error.code === "at_capacity")) {
      if (error.code === "at_capacity") this.#isFull = true;
      if (this.#link.isOpen) this.#dialLater(RETRY_MS);
      return false;
    }
    if (watch) {
      this.#link.close();
      this.#end(error);
      return false;
    }
    if (["forbidden", "store_failed"].includes(error.code)) {
      if (!this.#changes) this.#error = error; // the world is still there, for `reconnect`
      return true;
    }
    this.#memory.value = "";
    const mayBegin = !this.server.needsImage || this.image || this.#reopening?.image;
    const sequel = mayBegin && (autoOpen || this.#reopening) ? ", so a new one begins" : "";
    const wasQueued = this.#status && !hasBegun(this.#status);
    if (wasQueued && this.#reopening) return true; // nothing is lost, as it asks for the same again
    this.#notify("lost", `${describeLoss(error, wasQueued)}${sequel}.`, error.code);
    return true;
  }

  /** It holds no connection meanwhile. */
  #dialLater(delayMs) {
    this.#onOutage("connecting");
    this.#link.dialAfter(delayMs);
  }

  #onOutage(state) {
    this.#outage = this.#welcome || state === "loading" ? state : "connecting";
    this.#requests.interrupt();
    this.#update();
  }

  #onEnded({ code, message }) {
    const mayRenew = this.#outage ? message.includes("needs a ticket") && this.#tickets.noteRefusal() : this.#tickets.canRenew;
    if (code === "closed") this.#identity.renameTab(); // the other tab may be a copy of this one
    if (code === "forbidden" && mayRenew) this.#redial();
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
    return this.#requests.inTurn(work);
  }

  #call(type, fields) {
    return this.#ask(() => this.#requests.call(type, fields));
  }

  /** The bridge checks prompts too, but hangs up on a message that is malformed or huge. */
  #faultOf(prompt) {
    if (prompt == null) return undefined;
    if (typeof prompt !== "string") return new TempoactError("bad_input", "a prompt must be text");
    const most = this.#welcome?.max_prompt_characters ?? Infinity;
    if ([...prompt].length <= most) return undefined;
    return new TempoactError("too_large", `a prompt may have ${most} characters at most`);
  }

  /** A refusal leaves the world as it was. Without one, the state says why there is none. */
  async #replaceWorld(work) {
    this.#changes += 1;
    if (this.#outage === "ended") this.#redial();
    if (!this.#outage) this.#error = undefined;
    try {
      const done = this.#ask(work);
      this.#update();
      await done;
      this.#isEntering = true;
    } catch (error) {
      if (!this.#status?.session && error.code !== "disconnected") [this.#status, this.#error] = [undefined, error];
      throw error;
    } finally {
      this.#changes -= 1;
      if (!this.#outage) this.#isFull = false;
      this.#update();
    }
  }

  /** Ask until there is room. */
  async #takePlace(type, fields, file) {
    try {
      for (;;) {
        try {
          return await this.#requests.call(type, fields, file);
        } catch (error) {
          if (error.code !== "at_capacity" || this.#status?.state === "live") throw error;
        }
        this.#isFull = true;
        this.#dialLater(RETRY_MS + (file?.size ?? 0) / RESENT_BYTES_PER_MS);
      }
    } finally {
      this.#isFull = false;
    }
  }

  // The world.

  #onStatus(status) {
    const before = this.#status;
    this.#status = status;
    this.#isAway = false;
    if (status.key ? hasBegun(status) : status.state === "ended") this.#memory.value = status.key ?? "";
    if (status.key && status.code === "at_capacity") {
      this.#isFull = true;
      this.#dialLater(RETRY_MS);
    }
    this.#stream.takeStatus(status, before);
    if (status.session) this.#announce(status, before);
    this.#update();
  }

  /** Once for each epoch, which may have begun before a reload or during one. */
  #announce({ session, epoch, cause, worker, resumed, key }, before) {
    const last = this.#announced.value;
    this.#announced.value = `${session} ${epoch}`;
    if (last === this.#announced.value) return;
    if (session === before?.session) {
      if (cause in MOVES) this.#notify(cause, MOVES[cause](before.worker, worker));
    } else if (key && cause in RETURNS && (resumed || last.startsWith(session))) {
      this.#notify(cause, RETURNS[cause]);
    }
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
    if (this.#outage) return { state: this.#outage, message: this.#tickets.fault ?? this.#link.fault };
    if (this.#isAway) return { state: "paused", message: MESSAGES.away };
    const isComing = this.#changes || this.#options.watch || this.#isEntering;
    if (!status) return { state: isComing ? "opening" : "ready" };
    if (status.state === "ended" && this.#changes) return { state: "opening" };
    if (status.state === "ended" && now >= this.#stream.playback.dryAt) {
      return { state: "ended", error: new TempoactError(status.code, status.message) };
    }
    if (status.state === "queued" || status.state === "opening") return { state: status.state };
    return this.#stream.describe(now);
  }

  #notify(kind, message, code) {
    this.#dispatch("notice", { kind, message, code });
  }

  #dispatch(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}

/** A new world that waits in the queue is nothing to return to once its tab has left. */
function hasBegun(status) {
  return Boolean(status.session || status.resumed);
}

function checkId(id) {
  if (typeof id === "string" && WORLD_ID.test(id)) return id;
  throw new TempoactError("unknown_session", "no world has that id");
}
