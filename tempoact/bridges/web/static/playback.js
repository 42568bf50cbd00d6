// The page's buffer: it draws frames at the model's rate, and knows how much credit is left.

const RATE_WINDOW_MS = 2000;

export class Playback {
  rate = 1;
  #canvas;
  #frames = []; // in order: { dueAt, input, bitmap (once decoded), dropped }
  #dryAt = -Infinity;
  #drawnAt = [];

  constructor(canvas) {
    this.#canvas = canvas;
  }

  /** Return how late the chunk was, in milliseconds; negative if there was credit left. */
  add({ files, input }, now) {
    const periodMs = 1000 / this.rate;
    const lateMs = now - this.#dryAt;
    const start = Math.max(now, this.#dryAt);
    this.#dryAt = start + files.length * periodMs;
    this.#dropOvertaken((frame) => frame.dueAt <= now); // a hidden tab draws none of them
    files.forEach(async (file, offset) => {
      const frame = { dueAt: start + offset * periodMs, input };
      this.#frames.push(frame);
      frame.bitmap = await createImageBitmap(file);
      if (frame.dropped) frame.bitmap.close();
    });
    return lateMs;
  }

  creditMs(now) {
    return Math.max(0, this.#dryAt - now);
  }

  /** Draw the newest frame that is due, and return it if there is one. */
  draw(now) {
    if (!this.#dropOvertaken((frame) => frame.dueAt <= now && frame.bitmap)) return undefined;
    const frame = this.#frames.shift();
    const { width, height } = frame.bitmap;
    if (this.#canvas.width !== width || this.#canvas.height !== height) {
      Object.assign(this.#canvas, { width, height });
      this.#canvas.parentElement.style.setProperty("--aspect", width / height);
    }
    this.#canvas.getContext("2d").drawImage(frame.bitmap, 0, 0);
    frame.bitmap.close();
    this.#drawnAt.push(now);
    return frame;
  }

  /** As drawn lately, whatever the model's rate is. */
  framesPerS(now) {
    const times = (this.#drawnAt = this.#drawnAt.filter((at) => at > now - RATE_WINDOW_MS));
    const spanMs = Math.max(times.at(-1), now - 1000 / this.rate) - times[0];
    return times.length > 1 ? (1000 * (times.length - 1)) / spanMs : 0;
  }

  clear() {
    this.#drop(this.#frames.length);
    this.#dryAt = -Infinity;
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
