// Requests to the bridge. They take turns, wait for a connection, and may carry a file each way.

export class TempoactError extends Error {
  name = "TempoactError";

  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export class Requests {
  count = 0; // that are waiting or under way
  #link;
  #last = Promise.resolve();
  #connection;
  #call; // { resolve, reject, pieces }

  constructor(link) {
    this.#link = link;
    this.#disconnect();
  }

  /** Settles when there is a connection, or no hope of one. */
  get connected() {
    return this.#connection.promise;
  }

  inTurn(work) {
    this.count += 1;
    const done = this.#last.then(() => this.connected).then(work);
    this.#last = done.catch(() => {});
    return done.finally(() => (this.count -= 1));
  }

  /** Resolves with the pieces of the file that came in answer. */
  call(type, fields, file, pieceBytes) {
    for (let start = 0; start < (file?.size ?? 0); start += pieceBytes) {
      this.#link.sendRaw(file.slice(start, start + pieceBytes));
    }
    return new Promise((resolve, reject) => {
      if (this.#link.send(type, fields)) this.#call = { resolve, reject, pieces: [] };
      else reject(lostConnection());
    });
  }

  takePiece({ parts }) {
    this.#call?.pieces.push(...parts);
  }

  takeReply({ code, message }) {
    if (code) this.#call?.reject(new TempoactError(code, message));
    else this.#call?.resolve(this.#call.pieces);
    this.#call = undefined;
  }

  open() {
    this.#connection.resolve();
    this.#connection.isOpen = true;
  }

  /** The call under way fails. With an error, so do the requests that wait. */
  interrupt(error) {
    this.takeReply(error ?? lostConnection());
    if (error) this.#connection.reject(error);
    if (error || this.#connection.isOpen) this.#disconnect();
  }

  #disconnect() {
    this.#connection = Promise.withResolvers();
    this.#connection.promise.catch(() => {}); // nothing need be waiting
  }
}

function lostConnection() {
  return new TempoactError("disconnected", "the connection was lost");
}
