// The keys in force. The server reads them once a chunk, so a tap stays down until one has used it.

const OPPOSITE = { W: "S", S: "W", A: "D", D: "A", I: "K", K: "I", J: "L", L: "J" };
const ARROWS = { ArrowUp: "I", ArrowLeft: "J", ArrowDown: "K", ArrowRight: "L" };

export class Keys {
  #presses = []; // oldest first: { key, input (the first that carried it), used, released }
  #onChange;

  /** `onChange` hears whether the change was a press. */
  constructor(buttons, onChange) {
    this.#onChange = onChange;
    addEventListener("keydown", (event) => {
      const key = keyOf(event);
      const typing = event.target instanceof HTMLTextAreaElement;
      if (!key || typing || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      if (!event.repeat) this.#press(key);
    });
    addEventListener("keyup", (event) => this.#release([keyOf(event)]));
    addEventListener("blur", () => this.#release(Object.keys(OPPOSITE))); // no keyup will come
    for (const button of buttons) {
      const { key } = button.dataset;
      button.tabIndex = -1;
      button.onpointerdown = () => this.#press(key);
      button.onpointerup = button.onpointerleave = () => this.#release([key]);
      button.oncontextmenu = (event) => event.preventDefault();
    }
  }

  /** Of two opposite keys, the newer press wins. */
  get text() {
    const keys = this.#presses.map((press) => press.key);
    return keys.filter((key, age) => keys.indexOf(OPPOSITE[key]) < age).join("");
  }

  noteSent(input) {
    for (const press of this.#presses) press.input ??= input;
  }

  noteApplied(input) {
    for (const press of this.#presses) press.used ||= press.input <= input;
    this.#sweep();
  }

  #press(key) {
    this.#presses = [...this.#presses.filter((press) => press.key !== key), { key }];
    this.#onChange(true);
  }

  #release(keys) {
    for (const press of this.#presses) press.released ||= keys.includes(press.key);
    this.#sweep();
  }

  #sweep() {
    const before = this.text;
    // A press that was never sent, for want of a session, has no chunk to wait for.
    const isOver = (press) => press.released && (press.used || !press.input);
    this.#presses = this.#presses.filter((press) => !isOver(press));
    if (this.text !== before) this.#onChange(false);
  }
}

/** By position, so that the keys lie alike on every keyboard layout. */
function keyOf({ code = "" }) {
  const letter = code.replace(/^Key/, "");
  return ARROWS[code] ?? (letter in OPPOSITE ? letter : undefined);
}
