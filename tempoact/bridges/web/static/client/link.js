// A WebSocket to the bridge that dials again until the bridge says why it should not.

// A place waits for its player for a lease, which is 10 s by default, so no wait here is long.
const FIRST_RETRY_MS = 100;
const LONGEST_RETRY_MS = 700;
const PING_TIMEOUT_MS = 3000;
const SILENCE_MS = 5000; // the bridge says something every second
const FOR_GOOD = 1000;
const FOR_NOW = 4000;
const PASSING_CODES = ["loading", "disconnected", "timeout"];
const FAILURES_TO_TELL = 3; // in a row. Fewer are an ordinary restart
const NO_SOCKET =
  "The server answers, but its WebSocket does not get through. A proxy on the way must pass on the Upgrade header. Trying again…";

export class Link {
  fault; // why it keeps failing, as a sentence
  #url;
  #greet;
  #handlers;
  #socket;
  #attempt; // aborted when it is given up
  #timer; // for the next attempt, or for giving this one up
  #retryMs = 0;
  #failures = { cause: undefined, count: 0 };
  #cause; // of this attempt's failure, if it fails now
  #pageEvents;

  /**
   * `greet(signal)` gives the fields of each hello, or a promise of them. `handlers` has a function
   * for each type of message that matters, and for "reconnecting" and "loading".
   */
  constructor(url, greet, handlers) {
    this.#url = url;
    this.#greet = greet;
    this.#handlers = handlers;
    this.dial();
  }

  get isOpen() {
    return this.#socket?.readyState === WebSocket.OPEN;
  }

  async dial() {
    this.#hangUp(FOR_NOW);
    this.#followPage();
    this.#cause = undefined;
    const { signal } = (this.#attempt = new AbortController());
    try {
      if (this.#retryMs && !(await this.#ping(signal))) return;
      clearTimeout(this.#timer);
      const hello = await this.#greet(signal);
      if (!signal.aborted) this.#connect(hello);
    } catch {
      if (!signal.aborted) this.#fail("reconnecting");
    }
  }

  dialAfter(delayMs) {
    this.#hangUp(FOR_NOW);
    this.#timer = setTimeout(() => this.dial(), delayMs * (1 + Math.random() / 2));
  }

  send(type, fields) {
    return this.sendRaw(JSON.stringify({ type, ...fields }, wellFormed));
  }

  sendRaw(data) {
    if (!this.isOpen) return false;
    this.#socket.send(data);
    return true;
  }

  /** For a socket that is closing, and has yet to say so. */
  giveUp() {
    if (this.#socket) this.#fail("reconnecting");
  }

  close() {
    this.#hangUp(FOR_GOOD);
    this.#pageEvents?.abort();
  }

  #followPage() {
    this.#pageEvents?.abort();
    const { signal } = (this.#pageEvents = new AbortController());
    addEventListener("pagehide", () => this.#hangUp(FOR_NOW), { signal });
    addEventListener("pageshow", (event) => event.persisted && this.#fail("reconnecting"), { signal });
  }

  /** Browsers delay a WebSocket after failed ones, by up to a minute, and hide why it failed. */
  async #ping(signal) {
    this.#expectWithin(PING_TIMEOUT_MS);
    this.#cause = "The server cannot be reached. Trying again…";
    const url = new URL("ping", this.#url);
    if (location.origin) url.searchParams.set("origin", location.origin);
    const response = await fetch(url, { signal });
    this.#cause = response.ok ? NO_SOCKET : `The server answers with the error ${response.status}. Trying again…`;
    if (response.status !== 403) return true;
    this.#receive({ type: "ended", code: "forbidden", message: (await response.text()).trim() });
    return false;
  }

  #connect(hello) {
    this.#expectWithin(SILENCE_MS);
    const socket = (this.#socket = new WebSocket(this.#url.href.replace(/^http/, "ws")));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.send("hello", hello);
    socket.onmessage = ({ data }) => this.#receive(parse(data));
    socket.onclose = () => this.#fail("reconnecting");
  }

  #receive(message) {
    this.fault = this.#cause = undefined;
    if (message.type === "welcome") this.#retryMs = 0;
    if (message.type !== "ended") {
      this.#expectWithin(SILENCE_MS);
    } else if (PASSING_CODES.includes(message.code)) {
      return this.#fail(message.code === "loading" ? "loading" : "reconnecting");
    } else {
      this.close();
    }
    this.#handlers[message.type]?.(message);
  }

  #expectWithin(timeMs) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#fail("reconnecting"), timeMs);
  }

  #fail(why) {
    const cause = this.#cause;
    this.#failures = { cause, count: cause === this.#failures.cause ? this.#failures.count + 1 : 1 };
    if (this.#failures.count >= FAILURES_TO_TELL) this.fault = cause;
    this.#retryMs = Math.min(2 * this.#retryMs || FIRST_RETRY_MS, LONGEST_RETRY_MS);
    this.dialAfter(this.#retryMs);
    this.#handlers[why]();
  }

  #hangUp(code) {
    clearTimeout(this.#timer);
    this.#attempt?.abort();
    if (!this.#socket) return;
    this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close(code);
    this.#socket = undefined;
  }
}

/** A text field can be cut within a character, which the bridge would take for bad JSON. */
function wellFormed(_, value) {
  return typeof value === "string" ? value.replace(/\p{Surrogate}/gu, "\ufffd") : value;
}

function parse(data) {
  if (typeof data === "string") return JSON.parse(data);
  let end = 4 + new DataView(data).getUint32(0);
  const message = JSON.parse(new TextDecoder().decode(data.slice(4, end)));
  message.parts = message.sizes.map((size) => new Uint8Array(data, (end += size) - size, size));
  return message;
}
