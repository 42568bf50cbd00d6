// The page's buffer: it draws frames at the model's rate, and knows how much credit is left.

import { Decoder } from "./decoder.js";

const RATE_WINDOW_MS = 2000;

export class Playback {
  rate = 1;
  dryAt = -Infinity;
  hasFrame = false; // of this session, on the canvas
  #canvas;
  #decoder;
  #frames = []; // in order: { dueAt, input, bitmap (once decoded), dropped }
  #drawnAt = [];

  constructor(canvas, onError) {
    this.#canvas = canvas;
    this.#decoder = new Decoder(onError);
  }

  /** Only a chunk's last `shown` frames are played. The others just lead a decoder there. */
  add(chunk, now) {
    const periodMs = 1000 / this.rate;
    const start = Math.max(now, this.dryAt);
    this.dryAt = start + chunk.shown * periodMs;
    this.#dropOvertaken((frame) => frame.dueAt <= now); // a hidden tab draws none of them
    const frames = Array.from({ length: chunk.shown }, (_, offset) => ({
      dueAt: start + offset * periodMs,
      input: chunk.input,
    }));
    this.#frames.push(...frames);
    const first = chunk.parts.length - chunk.shown;
    this.#decoder.decode(chunk, first, (offset, bitmap) => {
      const frame = frames[offset - first];
      frame.bitmap = bitmap;
      if (frame.dropped) bitmap.close();
    });
  }

  creditMs(now) {
    return Math.max(0, this.dryAt - now);
  }

  /** Draw the newest frame that is due, and return it if there is one. */
  draw(now) {
    if (!this.#dropOvertaken((frame) => frame.dueAt <= now && frame.bitmap)) return undefined;
    const frame = this.#frames.shift();
    this.#show(frame.bitmap);
    frame.bitmap.close();
    this.hasFrame = true;
    this.#drawnAt = [...this.#drawnAt.filter((at) => at > now - RATE_WINDOW_MS), now];
    return frame;
  }

  /** A JPEG file in base 64, which stands in until there is a frame. */
  drawStill(picture) {
    const image = Object.assign(new Image(), { src: `data:image/jpeg;base64,${picture}` });
    image.onload = () => this.hasFrame || this.#show(image);
  }

  /** As drawn lately, whatever the model's rate is. */
  framesPerS(now) {
    const times = this.#drawnAt.filter((at) => at > now - RATE_WINDOW_MS);
    const spanMs = Math.max(times.at(-1), now - 1000 / this.rate) - times[0];
    return times.length > 1 ? (1000 * (times.length - 1)) / spanMs : 0;
  }

  /** Drop the frames that wait, and stay in the stream. */
  skip() {
    this.#drop(this.#frames.length);
    this.dryAt = -Infinity;
  }

  /** Get ready for another stream. */
  reset() {
    this.skip();
    this.#decoder.reset();
  }

  #show(image) {
    const [canvas, { width, height }] = [this.#canvas, image];
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    canvas.getContext("2d").drawImage(image, 0, 0);
  }

  /** Drop all before the last frame that is ready, and return whether there is such a frame. */
  #dropOvertaken(isReady) {
    const last = this.#frames.findLastIndex(isReady);
    this.#drop(last);
    return last >= 0;
  }

  #drop(count) {
    for (const frame of this.#frames.splice(0, count)) {
      frame.dropped = true;
      frame.bitmap?.close();
    }
  }
}
