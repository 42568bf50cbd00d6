// Playing an open world: chunks in, inputs out, and the pauses. It knows nothing of getting a world.

import { Controls } from "./controls.js";
import { Held } from "./held.js";
import { Playback } from "./playback.js";

const STALL_MS = 1000; // without a frame to show
const WATCHER_LEAD_MS = 2000; // a watcher with more than this to play skips ahead

export class Stream {
  playback;
  controls = new Controls((pressed) => this.#onControls(pressed));
  held = new Held();
  #options;
  #link;
  #player;
  #inputId = Date.now(); // chunks that were made for the page before a reload name smaller ones
  #pressedAt = new Map(); // by input, until a frame shows it
  #paused = false;
  #activeAt = 0;
  #startedAt = 0; // since when frames are due
  #refusal; // of the latest input
  #figures = { stalls: 0 };

  /** `player` has `status()`, `update()`, `dispatch(type, detail)`, `onDecoderError` and a closing `signal`. */
  constructor(canvas, options, link, player) {
    [this.#options, this.#link, this.#player] = [options, link, player];
    this.playback = new Playback(canvas, player.onDecoderError);
    requestAnimationFrame(() => this.#paint());
    if (options.watch) return;
    const { signal } = player;
    document.addEventListener("visibilitychange", () => (document.hidden ? this.pause() : this.play()), { signal });
    if (options.controls) this.controls.listen(canvas, options.keyboard, signal);
  }

  get stats() {
    const [playback, now] = [this.playback, performance.now()];
    return { ...this.#figures, framesPerS: playback.framesPerS(now), creditS: playback.creditMs(now) / 1000 };
  }

  describe(now) {
    if (this.#options.watch ? this.#player.status().paused : this.#paused) return { state: "paused" };
    const isLate = now > Math.max(this.playback.dryAt, this.#startedAt) + STALL_MS;
    if (isLate) return { state: "stalled", message: this.#refusal };
    return { state: this.playback.hasFrame ? "playing" : "opening" };
  }

  /** End a pause, and return whether the input could be sent. */
  play(events = []) {
    if (this.#options.watch || document.hidden) return false;
    this.#activeAt = performance.now();
    if (this.#paused) this.#startedAt = this.#activeAt;
    this.#paused = false;
    return this.#sendInput(events);
  }

  pause() {
    if (this.#options.watch || this.#paused) return;
    this.#paused = true;
    this.#pressedAt.clear();
    this.#link.send("pause");
    this.#player.update();
  }

  takeStatus(status, before) {
    const isNewSession = status.session !== before?.session;
    if (isNewSession) {
      this.playback.reset();
      this.#pressedAt.clear();
      this.playback.hasFrame = this.#paused = false;
      this.#activeAt = performance.now();
      if (status.key !== before?.key) this.held.dropPrompt();
    }
    this.#paused ||= status.spent === this.#inputId; // the model waits for the next input
    if (status.spent) this.controls.noteApplied(status.spent); // its last chunk may have been empty
    const isNew = isNewSession || before?.state !== "live";
    if (isNew || (before.paused && !status.paused && this.#options.watch)) this.#startedAt = performance.now();
    if (isNew && this.#paused) this.#link.send("pause"); // the last socket may not have delivered it
    else if (document.hidden) this.pause();
    else if (isNew) this.#sendInput([]);
  }

  takeChunk(chunk) {
    const [playback, now] = [this.playback, performance.now()];
    playback.rate = this.#player.status().rate;
    if (this.#options.watch && playback.creditMs(now) > WATCHER_LEAD_MS) playback.skip();
    const wasFlowing = playback.dryAt > this.#startedAt && !this.#paused;
    if (wasFlowing && now > playback.dryAt + 1000 / playback.rate) this.#figures.stalls += 1;
    playback.add(chunk, now);
    this.#link.send("report", { number: chunk.number, credit_s: playback.creditMs(now) / 1000 });
    const { codec, compute_s: computeS, batch_size: batchSize } = chunk;
    Object.assign(this.#figures, { codec, computeS, batchSize });
    this.controls.noteApplied(chunk.input);
    this.held.noteApplied(chunk.input);
  }

  takeRefusal({ code, message, input }) {
    const text = (this.#refusal = `The model refused an input: ${message}`);
    this.#pressedAt.clear();
    const { trial, hasChanged, wasTrial } = this.held.takeRefusal(input, this.controls.resting);
    this.controls.noteApplied(this.#inputId);
    if ((trial || hasChanged) && !this.#paused) this.#sendInput([], trial); // its keys were refused with it
    if (!wasTrial) this.#player.dispatch("notice", { kind: "refused", message: text, code });
  }

  #paint() {
    if (this.#player.signal.aborted) return;
    requestAnimationFrame(() => this.#paint());
    if (this.#options.controls && !this.#options.watch) this.controls.poll();
    const now = performance.now();
    const frame = this.playback.draw(now);
    if (frame) this.#onDrawn(frame, now);
    if (this.controls.isActive || this.held.fields.keys || !this.playback.hasFrame) this.#activeAt = now;
    if (now > this.#activeAt + 1000 * this.#options.idleS) this.pause();
    this.#player.update();
  }

  /** A frame's latency is that of the latest press that it is the first to show. */
  #onDrawn(frame, now) {
    let latencyS;
    for (const [input, pressedAt] of this.#pressedAt) {
      if (input > frame.input) break;
      this.#figures.latencyS = latencyS = (now - pressedAt) / 1000;
      this.#pressedAt.delete(input);
    }
    this.#player.dispatch("frame", { latencyS });
  }

  #onControls(pressed) {
    this.#player.dispatch("keys");
    if (this.#paused && !pressed.length && !this.controls.isActive) return;
    if (this.play(this.controls.asEvents(pressed)) && pressed.length) this.#pressedAt.set(this.#inputId, this.#activeAt);
  }

  #sendInput(events, trial) {
    const status = this.#player.status();
    if (this.#options.watch || !status?.session || status.state === "ended") return false;
    const controls = trial ?? this.controls.value;
    const value = { ...controls, ...this.held.fields };
    if (!this.#link.send("input", { id: ++this.#inputId, value, events })) return false;
    this.controls.noteSent(this.#inputId);
    this.held.noteSent(this.#inputId, controls, Boolean(trial));
    this.#refusal = undefined;
    return true;
  }
}
