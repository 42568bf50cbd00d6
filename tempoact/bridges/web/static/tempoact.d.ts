/** tempoact's JavaScript client. Import it from the bridge, whose version it must match. */

export type State =
  | "connecting"
  | "loading" // the server is loading its model
  | "ready" // no world is open
  | "opening"
  | "queued" // in the server's admission queue
  | "full" // refused for lack of room, and asking again every few seconds
  | "playing" // frames are being drawn
  | "paused"
  | "stalled" // frames are due, but none has come for a second
  | "reconnecting"
  | "ended"; // `error` says why

export interface Options {
  /** A function is called for every connection, and so renews a ticket that expires. */
  ticket?: string | (() => string | Promise<string>);
  /** The server's shared token. */
  token?: string;
  /** One of the server's models. A ticket's own choice comes first. */
  model?: string;
  /** Watch the world with this `watchId` instead of playing. */
  watch?: string;
  /** Return to this tab's world, or else to the player's latest. Default: true. */
  resume?: boolean;
  /** Open a world when there is none to return to. Default: true. */
  autoOpen?: boolean;
  /** Steer by keyboard, dragging and gamepad, as the model declares. Default: true. */
  controls?: boolean;
  /** Where key presses are heard. Default: the canvas, while it has the focus. */
  keyboard?: EventTarget;
  /** Pause after this long without input. Default: 6. */
  idleS?: number;
  /** False forgets the world and `image` on a reload. Give each player of one page its own name. */
  remember?: string | false;
}

export interface WorldOptions {
  /** A safe integer. Default: a random one. */
  seed?: number;
  prompt?: string;
  /** The first picture, in any format that the browser reads. Default: the player's `image`. */
  image?: Blob;
}

export interface Controls {
  keys: { key: string; label: string; codes: string[] }[];
  axes: {
    label: string;
    keys: string | null;
    field: string | null;
    mouse: "x" | "y" | null;
    gamepad: number | null;
  }[];
  text: { field: string; label: string } | null;
}

export interface Server {
  /** From the ticket, or "". It is a user's text, like every label and message here. */
  name: string;
  right: "play" | "watch";
  controls: Controls;
  takesPrompt: boolean;
  takesImage: boolean;
  /** Without a picture, `open` and `autoOpen` fail with "bad_input". `restore` needs none. */
  needsImage: boolean;
  examplePrompt: string;
  maxPromptCharacters: number;
  makesClips: boolean;
  needsTickets: boolean;
  isDemo: boolean;
  /** The server records what is played. */
  records: boolean;
  /** The most worlds that a player may have kept, and for how long after each was last played. */
  keptWorlds: number;
  keptS: number;
  /** False if there is no ticket and no storage, so that a reload will not find the worlds. */
  knowsPlayer: boolean;
}

export interface World {
  /** For `resume` and `delete`. Unlike `session`, it lasts. Only the player is told. */
  id?: string;
  /** False if the server keeps no worlds, or had no room for this one. */
  isKept: boolean;
  session: string;
  worker: string;
  epoch: number;
  /** Frames a second. */
  rate: number;
  /** Its player's. */
  name: string;
  /** For the `watch` option. It passes to the worlds made from this one. Only the player is told. */
  watchId?: string;
  prompt?: string;
}

export interface KeptWorld {
  id: string;
  model: string;
  prompt?: string;
  playedAt: Date;
  expiresAt: Date;
  /** A small picture of where it was left, as a `data:` address. */
  picture?: string;
}

export interface Stats {
  framesPerS: number;
  /** How long the frames that have arrived would play. */
  creditS: number;
  /** Chunks that came more than a frame late. */
  stalls: number;
  /** From the latest key press that a frame has shown, to that frame. */
  latencyS?: number;
  /** "jpeg", or H.264's name in WebCodecs. */
  codec?: string;
  computeS?: number;
  batchSize?: number;
}

export interface Notice {
  /** "lost" is a world that could not be got back, and "refused" an input. The rest are moves. */
  kind: "lost" | "refused" | "handoff" | "replay" | "rebuilt" | "snapshot" | "reopen";
  message: string;
  code?: string;
}

export interface PlayerEvents {
  /** `state` or `message` has changed. */
  state: Event;
  notice: CustomEvent<Notice>;
  /** A frame has been drawn. It has a latency if it is the first to show a key press. */
  frame: CustomEvent<{ latencyS?: number }>;
  /** `keys` or an axis has changed. */
  keys: Event;
  /** More of a save, a clip or a picture has crossed the network. */
  progress: CustomEvent<{ bytes: number; totalBytes: number }>;
}

export class TempoactError extends Error {
  /** One of tempoact's error codes, such as "forbidden" or "bad_snapshot". */
  readonly code: string;
}

export class Player extends EventTarget {
  /** Connect to the bridge at `url`, and draw into `canvas`, which takes the frames' size. */
  constructor(url: string | URL, canvas: HTMLCanvasElement, options?: Options);

  readonly state: State;
  /** A sentence about the state, for the player. It is "" while playing. */
  readonly message: string;
  readonly error: TempoactError | undefined;
  /** Known once the state has left "connecting" and "loading". */
  readonly server: Server | undefined;
  /** Its own model, and all that it could be given as `model`. Known even while "loading". */
  readonly model: string | undefined;
  readonly models: string[];
  readonly world: World | undefined;
  /** Where the server `needsImage`: the latest that `open` could read. It outlasts a reload. */
  readonly image: Blob | undefined;
  /** The keys in force. */
  readonly keys: string;
  readonly stats: Stats;

  /**
   * These four keep the player's place on a full server, and the old world among `worlds()`. If they
   * fail, the old world goes on. If the connection is lost, they wait for the next.
   */
  open(options?: WorldOptions): Promise<void>;
  restore(save: Blob): Promise<void>;
  /** Goes back to a kept world of its own model, and takes that from any other tab. */
  resume(id: string): Promise<void>;
  /** Time spent standing still does not count. */
  rewind(seconds?: number): Promise<{ isAtLimit: boolean }>;
  /** The player's kept worlds, the latest first. */
  worlds(): Promise<KeptWorld[]>;
  /** Deletes one for good. */
  delete(id: string): Promise<void>;
  /** Ends the world's link to watch, sends its watchers away, and returns the new `watchId`. */
  revoke(): Promise<string>;
  /** A compact save, for `restore`. */
  save(): Promise<Blob>;
  /** An MP4 file of the last ten seconds or more. */
  clip(): Promise<Blob>;

  /** Put these fields in every input from now on. `undefined` takes one out. A refusal undoes it. */
  hold(fields: Record<string, unknown>): void;
  /** Send an event to exactly one chunk. Returns false if there is no connection to a world. */
  emit(event: unknown): boolean;
  /** For buttons of your own. */
  press(key: string): void;
  release(key: string): void;
  play(): void;
  pause(): void;

  /** Connect again after the state has become "ended", and take the world back from another tab. */
  reconnect(): void;
  /** Free the world's place at once. It stays among `worlds()`, but no page returns to it unasked. */
  close(): void;

  addEventListener<Type extends keyof PlayerEvents>(
    type: Type,
    listener: (event: PlayerEvents[Type]) => void,
    options?: boolean | AddEventListenerOptions,
  ): void;
  addEventListener(...parts: Parameters<EventTarget["addEventListener"]>): void;
}
