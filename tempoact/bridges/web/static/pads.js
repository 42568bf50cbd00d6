// The keys on the page, for a touch screen or a mouse.

import { make } from "./dom.js";

const CROSSES = { WASD: "Move", IJKL: "Look" }; // in the order up, left, down, right

export class Pads {
  #element;
  #player;
  #keys = new Map(); // by pointer that is down; undefined while it is between keys

  constructor(element, player) {
    this.#element = element;
    this.#player = player;
    element.addEventListener("pointerdown", (event) => this.#follow(event));
    element.addEventListener("contextmenu", (event) => event.preventDefault());
    element.addEventListener("mousedown", (event) => event.preventDefault()); // takes no focus
    addEventListener("pointermove", (event) => this.#keys.has(event.pointerId) && this.#follow(event));
    addEventListener("pointerup", (event) => this.#lift(event));
    addEventListener("pointercancel", (event) => this.#lift(event));
    player.addEventListener("keys", () => {
      for (const pad of element.querySelectorAll("[data-key]")) {
        pad.classList.toggle("down", player.keys.includes(pad.dataset.key));
      }
    });
  }

  offer(keys) {
    const left = new Map(keys.map((each) => [each.key, each]));
    const groups = [];
    for (const [letters, title] of Object.entries(CROSSES)) {
      if (![...letters].every((key) => left.has(key))) continue;
      const pads = [...letters].map((key) => newPad(left.get(key), key));
      groups.push(make("figure", { className: "cross" }, ...pads, make("figcaption", { textContent: title })));
      for (const key of letters) left.delete(key);
    }
    const others = [...left.values()].map((each) => newPad(each, describe(each)));
    if (others.length) groups.push(make("figure", { className: "row" }, ...others));
    this.#element.replaceChildren(...groups);
  }

  /** A touch sends all its events to the key where it began, so look for the one that it is on. */
  #follow({ pointerId, clientX, clientY }) {
    this.#move(pointerId, document.elementFromPoint(clientX, clientY)?.dataset.key);
  }

  #lift({ pointerId }) {
    this.#move(pointerId, undefined);
    this.#keys.delete(pointerId);
  }

  #move(pointerId, key) {
    const before = this.#keys.get(pointerId);
    this.#keys.set(pointerId, key);
    if (before && ![...this.#keys.values()].includes(before)) this.#player.release(before);
    if (key) this.#player.press(key);
  }
}

function describe({ label, codes }) {
  const name = codes[0].replace(/^(Key|Digit)/, "");
  return name === label ? label : `${label} (${name})`;
}

function newPad({ key, label }, textContent) {
  const pad = make("button", { textContent, tabIndex: -1, title: label, ariaLabel: label });
  pad.dataset.key = key;
  return pad;
}
