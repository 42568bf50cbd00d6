// A WebSocket to the bridge that dials again until the bridge says why it should not.

const FIRST_RETRY_MS = 250;
const LONGEST_RETRY_MS = 4000;

// The token stays in the fragment, which reaches no server's log.
const token = new URLSearchParams(location.hash.slice(1)).get("token") ?? "";
for (const anchor of document.querySelectorAll("nav a[href]")) anchor.hash = location.hash;
addEventListener("hashchange", () => location.reload());

export class Link {
  #url;
  #handlers;
  #socket;
  #retry;
  #retryMs = FIRST_RETRY_MS;

  /** `handlers` has a function for each type of message, and for "reconnecting" and "loading". */
  constructor(path, handlers) {
    this.#url = new URL(path, location.href).href.replace(/^http/, "ws");
    this.#handlers = handlers;
    addEventListener("pagehide", () => this.#close());
    addEventListener("pageshow", (event) => event.persisted && this.dial());
    this.dial();
  }

  /** Start afresh, which ends the session of the socket before. */
  dial() {
    this.#close();
    const socket = (this.#socket = new WebSocket(this.#url));
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.send("hello", { token });
    socket.onmessage = ({ data }) => this.#receive(parse(data));
    socket.onclose = () => this.#dialLater("reconnecting");
  }

  send(type, fields) {
    if (this.#socket.readyState !== WebSocket.OPEN) return false;
    this.#socket.send(JSON.stringify({ type, ...fields }));
    return true;
  }

  #receive(message) {
    if (message.type !== "ended") {
      this.#retryMs = FIRST_RETRY_MS;
    } else if (message.code === "loading") {
      return this.#dialLater("loading");
    } else {
      this.#close();
      if (message.code === "forbidden") message.message += ": add #token=… to the address";
    }
    this.#handlers[message.type](message);
  }

  #dialLater(why) {
    this.#close();
    this.#retry = setTimeout(() => this.dial(), this.#retryMs * (1 + Math.random() / 2));
    this.#retryMs = Math.min(2 * this.#retryMs, LONGEST_RETRY_MS);
    this.#handlers[why]();
  }

  #close() {
    clearTimeout(this.#retry);
    if (!this.#socket) return;
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close(1000);
  }
}

function parse(data) {
  if (typeof data === "string") return JSON.parse(data);
  let end = 4 + new DataView(data).getUint32(0);
  const chunk = JSON.parse(new TextDecoder().decode(data.slice(4, end)));
  chunk.files = chunk.sizes.map((size) => new Blob([data.slice(end, (end += size))]));
  return chunk;
}
