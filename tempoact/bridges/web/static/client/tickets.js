// Getting a ticket from a site that may be slow, away, or answer with an error page.

import { deferred, sleep } from "./requests.js";

const JWT = /^e[wy][\w-]+\.[\w-]+\.[\w-]*$/;
const PATIENCE_MS = 4000; // then it asks again, and takes whichever answer comes first
const FIRST_RETRY_MS = 250;
const LONGEST_RETRY_MS = 3000;

export class Tickets {
  fault; // why there is none yet, as a sentence
  #source;
  #isNeeded = false; // so that an empty answer is a fault
  #wasEmpty = false;

  constructor(source) {
    this.#source = source;
  }

  get canRenew() {
    return typeof this.#source === "function";
  }

  /** Call it when the bridge has asked for a ticket. Returns whether a ticket may yet come. */
  noteRefusal() {
    const wasMissing = this.canRenew && this.#wasEmpty && !this.#isNeeded;
    this.#isNeeded ||= wasMissing;
    return wasMissing;
  }

  async get(signal) {
    if (!this.canRenew) return this.#source;
    const first = deferred();
    let retryMs = FIRST_RETRY_MS;
    while (!signal.aborted) {
      const failure = this.#ask().then(first.resolve, (error) => error?.message ?? String(error));
      const silence = sleep(PATIENCE_MS).then(() => "it does not answer");
      const outcome = await Promise.race([first.promise, failure, silence]);
      if (typeof outcome === "string") this.fault = `The site gave no ticket (${outcome}). Trying again…`;
      const answer = await Promise.race([first.promise, sleep(retryMs)]);
      if (answer) {
        this.fault = undefined;
        return answer.ticket;
      }
      retryMs = Math.min(2 * retryMs, LONGEST_RETRY_MS);
    }
    return undefined;
  }

  async #ask() {
    const source = this.#source;
    const ticket = String((await source()) ?? "").trim();
    if (!JWT.test(ticket) && (ticket || this.#isNeeded)) throw new Error("it answered with something else");
    this.#wasEmpty = !ticket;
    return { ticket };
  }
}
