// The keys and axes in force, from the keyboard, a drag on the picture, a gamepad or the caller.

const DRAG_PIXELS = 80; // from where a drag began to the end of its axis
const KEY_THRESHOLD = 0.25; // an axis that steers two keys presses one beyond this
const DEAD_ZONE = 0.1;
const AXES_MS = 50; // between changes of field axes: the bridge reads only 100 messages a second
const UNTYPED = ["button", "checkbox", "color", "file", "image", "reset", "submit"]; // inputs

export class Controls {
  #declared = { keys: [], axes: [] };
  #holdsTaps = true;
  #presses = []; // oldest first: { key, source, input (the first that carried it), used, released }
  #axisValues = {};
  #axesChangedAt = -Infinity;
  #drag; // { id, startX, startY, x, y }
  #onChange;

  /** `onChange` hears the keys that have just been pressed. */
  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** The server reads the keys once a chunk. Without events, a tap stays down until it has. */
  declare(declared, takesEvents) {
    this.#declared = declared;
    this.#holdsTaps = !takesEvents;
    this.#axisValues = {};
    for (const { field } of declared.axes) if (field) this.#axisValues[field] = 0;
  }

  /** Of two opposite keys, the newer press wins. */
  get keys() {
    const keys = this.#presses.map((press) => press.key);
    const wins = (key, age) => keys.lastIndexOf(this.#opposite(key)) < age;
    return [...new Set(keys.filter(wins))].join("");
  }

  get value() {
    return { ...(this.#declared.keys.length && { keys: this.keys }), ...this.#axisValues };
  }

  /** The value while nothing is pressed. */
  get resting() {
    return Object.fromEntries(Object.keys(this.value).map((field) => [field, field === "keys" ? "" : 0]));
  }

  get isActive() {
    return Boolean(this.keys) || Object.values(this.#axisValues).some(Boolean);
  }

  /** A key is down while any of its sources holds it. */
  set(key, source, down) {
    const held = this.#presses.find((x) => x.key === key && x.source === source && !x.released);
    if (down && !held) {
      this.#presses = [...this.#presses.filter((x) => x.key !== key || !x.released), { key, source }];
      this.#onChange([key]);
    } else if (held && !down) {
      this.#release([held]);
    }
  }

  asEvents(pressed) {
    return this.#holdsTaps ? [] : pressed.map((keys) => ({ keys }));
  }

  noteSent(input) {
    for (const press of this.#presses) press.input ??= input;
  }

  noteApplied(input) {
    for (const press of this.#presses) press.used ||= press.input <= input;
    this.#sweep();
  }

  listen(canvas, keyboard, signal) {
    if (canvas.tabIndex < 0) canvas.tabIndex = 0;
    canvas.style.touchAction = "none";
    const on = (target, type, listener) => target.addEventListener(type, listener, { signal });
    const always = (type, listener) => addEventListener(type, listener, { signal, capture: true });
    on(keyboard, "keydown", (event) => {
      if (!this.#isShortcut(event) && this.#setCode(event.code, true)) event.preventDefault();
    });
    always("keyup", (event) => this.#setCode(event.code, false));
    // No keyup comes to a window without the focus, under a menu, or on macOS while Command is down.
    const isButton = (press) => this.#keyOf(press.source);
    on(window, "blur", () => this.#release(this.#presses));
    on(window, "contextmenu", (event) => event.defaultPrevented || this.#release(this.#presses.filter(isButton)));
    always("keyup", ({ key }) => key === "Meta" && this.#release(this.#presses.filter(isButton)));
    on(canvas, "mousedown", (event) => this.#setCode(`Mouse${event.button}`, true));
    always("mouseup", (event) => this.#setCode(`Mouse${event.button}`, false));
    on(canvas, "contextmenu", (event) => this.#keyOf("Mouse2") && event.preventDefault());
    on(canvas, "pointerdown", ({ pointerId: id, clientX, clientY }) => {
      canvas.setPointerCapture(id);
      this.#drag = { id, startX: clientX, startY: clientY, x: 0, y: 0 };
    });
    on(canvas, "pointermove", ({ pointerId, clientX, clientY }) => {
      const drag = this.#drag;
      if (drag?.id !== pointerId) return;
      drag.x = (clientX - drag.startX) / DRAG_PIXELS;
      drag.y = (clientY - drag.startY) / DRAG_PIXELS;
      this.poll();
    });
    on(canvas, "lostpointercapture", ({ pointerId }) => {
      if (this.#drag?.id === pointerId) this.#drag = undefined;
    });
  }

  /** A gamepad sends no events, so call this for every frame of the display. */
  poll() {
    const gamepads = connectedGamepads();
    for (const { key, codes } of this.#declared.keys) {
      for (const code of codes.filter((each) => each.startsWith("Gamepad"))) {
        const button = Number(code.slice("Gamepad".length));
        this.set(key, code, gamepads.some((pad) => pad.buttons[button]?.pressed));
      }
    }
    const values = {};
    for (const axis of this.#declared.axes) {
      const readings = [this.#drag?.[axis.mouse], ...gamepads.map((pad) => pad.axes[axis.gamepad])];
      const sum = readings.reduce((total, x) => total + (Math.abs(x) > DEAD_ZONE ? x : 0), 0);
      const value = Math.max(-1, Math.min(1, sum));
      if (axis.keys) this.#setKeyAxis(axis.keys, value);
      else values[axis.field] = Math.round(20 * value) / 20 || 0; // or a stick's jitter would be sent
    }
    this.#setFieldAxes(values);
  }

  #setKeyAxis(keys, value) {
    const [negative, positive] = keys;
    this.set(negative, keys, value < -KEY_THRESHOLD);
    this.set(positive, keys, value > KEY_THRESHOLD);
  }

  #setFieldAxes(values) {
    const now = performance.now();
    const isSame = Object.keys(values).every((field) => values[field] === this.#axisValues[field]);
    if (isSame || now < this.#axesChangedAt + AXES_MS) return;
    [this.#axisValues, this.#axesChangedAt] = [values, now];
    this.#onChange([]);
  }

  /** Codes name positions, so that the keys lie alike on every keyboard layout. */
  #keyOf(code) {
    return this.#declared.keys.find(({ codes }) => codes.includes(code))?.key;
  }

  #setCode(code, down) {
    const key = this.#keyOf(code);
    if (key) this.set(key, code, down);
    return Boolean(key);
  }

  #isShortcut({ target, metaKey, ctrlKey, altKey }) {
    const isFree = (name) => !this.#keyOf(`${name}Left`) && !this.#keyOf(`${name}Right`);
    const isField = target.matches?.("input, textarea, select") && !target.readOnly && !UNTYPED.includes(target.type);
    const typing = target.isContentEditable || isField;
    return typing || metaKey || (ctrlKey && isFree("Control")) || (altKey && isFree("Alt"));
  }

  #opposite(key) {
    const pair = this.#declared.axes.find((axis) => axis.keys?.includes(key))?.keys;
    return pair?.replace(key, "");
  }

  #release(presses) {
    for (const press of presses) press.released = true;
    this.#sweep();
  }

  #sweep() {
    const before = this.keys;
    // A press that was never sent, for want of a session, has no chunk to wait for.
    const waits = (press) => this.#holdsTaps && press.input && !press.used;
    this.#presses = this.#presses.filter((press) => !press.released || waits(press));
    if (this.keys !== before) this.#onChange([]);
  }
}

function connectedGamepads() {
  try {
    return navigator.getGamepads().filter(Boolean);
  } catch {
    return []; // a frame's permissions or plain HTTP can rule gamepads out
  }
}
