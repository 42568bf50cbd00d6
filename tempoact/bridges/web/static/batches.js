// One worker's recent batches, from the differences between its running totals.

const HISTORY_S = 10;
const AVERAGE_S = 3;
const LEAST_HEIGHT = 4; // in sessions, so that batches of one do not fill the strip

export class Batches {
  #spans = []; // between two statuses: { startS, endS, busyS, sizes }
  #last;

  add(timeS, worker) {
    const last = this.#last;
    this.#last = { timeS, ...worker };
    if (!last || timeS <= last.timeS) return;
    const sizes = Object.entries(worker.batch_sizes).flatMap(([size, calls]) =>
      Array(Math.max(0, calls - (last.batch_sizes[size] ?? 0))).fill(Number(size)),
    );
    const busyS = Math.max(0, worker.busy_s - last.busy_s);
    this.#spans.push({ startS: last.timeS, endS: timeS, busyS, sizes });
    this.#spans = this.#since(HISTORY_S);
  }

  get averages() {
    const spans = this.#since(AVERAGE_S);
    const sizes = spans.flatMap((span) => span.sizes);
    const durationS = sum(spans.map((span) => span.endS - span.startS)) || 1;
    return {
      busyShare: Math.min(1, sum(spans.map((span) => span.busyS)) / durationS),
      meanSize: sum(sizes) / (sizes.length || 1),
      chunksPerS: sum(sizes) / durationS,
    };
  }

  /** Within a span the order of batches is unknown, so they are spread evenly. */
  draw(canvas) {
    const { width, height } = canvas;
    const context = canvas.getContext("2d");
    const colours = getComputedStyle(canvas);
    const tallest = this.#spans.flatMap((span) => span.sizes).reduce((a, b) => Math.max(a, b), 0);
    const unit = height / Math.max(LEAST_HEIGHT, tallest);
    const toX = (timeS) => width * (1 - (this.#last.timeS - timeS) / HISTORY_S);
    context.clearRect(0, 0, width, height);
    for (const { startS, endS, sizes } of this.#spans) {
      const pitch = (toX(endS) - toX(startS)) / sizes.length;
      const barWidth = Math.min(8, 0.75 * pitch);
      sizes.forEach((size, position) => {
        context.fillStyle = colours.getPropertyValue(size > 1 ? "--good" : "--mark");
        const x = toX(startS) + position * pitch;
        for (let level = 1; level <= size; level++) {
          context.fillRect(x, height - level * unit, barWidth, 0.88 * unit);
        }
      });
    }
  }

  #since(ageS) {
    return this.#spans.filter((span) => span.endS > this.#last.timeS - ageS);
  }
}

export function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
