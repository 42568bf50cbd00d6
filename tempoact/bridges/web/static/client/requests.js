// Requests to the bridge. They take turns, wait for a connection, and may carry a file each way.

const MOST_TRIES = 5; // of one request, in case it is what breaks the connection
const LOST = { code: "disconnected", message: "the connection was lost" };

export class TempoactError extends Error {
  name = "TempoactError";

  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export class Requests {
  limits; // the bridge's welcome
  #link;
  #onProgress;
  #last = Promise.resolve();
  #connection; // settles when there is one, or no hope of one
  #ending; // why there will be no connection unasked
  #call; // { resolve, reject, type, fields, file, sentBytes, isAsked, pieces, receivedBytes }

  /** `onProgress` hears how much of a file has crossed, and its size. */
  constructor(link, onProgress) {
    this.#link = link;
    this.#onProgress = onProgress;
    this.#disconnect();
  }

  inTurn(work) {
    const done = this.#last.then(() => this.#connection.promise).then(work);
    this.#last = done.catch(() => {});
    return done;
  }

  /** A request that loses its connection may have been carried out, so it asks again to find out. */
  async call(type, fields, file) {
    for (let tries = 1; ; tries++) {
      if (this.#ending) throw this.#ending;
      await this.#connection.promise; // also at first, since it may have been lost while a file was being read
      try {
        return await this.callOnce(type, fields, file);
      } catch (error) {
        error.wasRepeated = tries > 1;
        if (error.code !== "disconnected" || tries === MOST_TRIES) throw error;
      }
    }
  }

  /** Resolves with the reply, whose `pieces` are those of the file that came with it. */
  callOnce(type, fields, file) {
    const { promise, resolve, reject } = deferred();
    this.#call = { resolve, reject, type, fields, file, sentBytes: 0, pieces: [], receivedBytes: 0 };
    this.takeGot({ nbytes: 0 });
    return promise;
  }

  takeGot({ nbytes }) {
    const call = this.#call;
    if (!call || call.isAsked) return;
    const size = call.file?.size ?? 0;
    let isSent = true;
    while (isSent && call.sentBytes < Math.min(size, nbytes + this.limits?.window_bytes)) {
      isSent = this.#link.sendRaw(call.file.slice(call.sentBytes, (call.sentBytes += this.limits.piece_bytes)));
    }
    if (isSent && nbytes >= size) isSent = call.isAsked = this.#link.send(call.type, call.fields);
    if (isSent && size) this.#onProgress(nbytes, size);
    if (isSent) return;
    this.#link.giveUp();
    this.takeReply(LOST);
  }

  takePiece({ parts: [piece], total }) {
    const call = this.#call;
    if (!call) return;
    call.pieces.push(piece);
    this.#link.send("got", { nbytes: (call.receivedBytes += piece.length) });
    this.#onProgress(call.receivedBytes, total);
  }

  takeReply(reply) {
    if (reply.code) this.#call?.reject(new TempoactError(reply.code, reply.message));
    else this.#call?.resolve({ ...reply, pieces: this.#call.pieces });
    this.#call = undefined;
  }

  open() {
    this.#connection.resolve();
    this.#connection.isOpen = true;
  }

  /** The call under way fails. With an error, so do the requests that wait. */
  interrupt(error) {
    this.#ending = error;
    this.takeReply(error ?? LOST);
    if (error) this.#connection.reject(error);
    if (error || this.#connection.isOpen) this.#disconnect();
  }

  #disconnect() {
    this.#connection = deferred();
    this.#connection.promise.catch(() => {}); // nothing need be waiting
  }
}

/** Safari has had Promise.withResolvers only since 17.4. */
export function deferred() {
  const parts = {};
  parts.promise = new Promise((resolve, reject) => Object.assign(parts, { resolve, reject }));
  return parts;
}

export function sleep(timeMs) {
  return new Promise((resolve) => setTimeout(resolve, timeMs));
}
