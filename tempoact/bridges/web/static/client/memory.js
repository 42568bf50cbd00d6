// What the client keeps in the browser: who is playing, in which tab, and in which world.

const MOST_KEPT_BYTES = 2e6; // the site shares some 5 MB of storage with us

export function randomId(bytes) {
  const digits = (byte) => byte.toString(16).padStart(2, "0");
  return Array.from(crypto.getRandomValues(new Uint8Array(bytes)), digits).join("");
}

/** A value that outlasts a reload of this tab, where the browser allows that. */
export class Memory {
  isStored = false;
  #name;
  #storage;
  #value;

  /** Without a name, it lasts only as long as the page. */
  constructor(name, storage = "sessionStorage") {
    [this.#name, this.#storage] = [name, storage];
    this.#value = this.#use((storage) => storage.getItem(name)) ?? "";
    this.isStored = Boolean(this.#value);
  }

  get value() {
    return this.#value;
  }

  set value(value) {
    if (value === this.#value) return;
    this.isStored = this.#use((storage) => storage.setItem(this.#name, value) ?? true) ?? false;
    this.#value = value;
  }

  #use(action) {
    try {
      return this.#name ? action(globalThis[this.#storage]) : undefined;
    } catch {
      return undefined; // in a frame of another site, storage may be blocked
    }
  }
}

/** The secret that worlds belong to where there are no tickets, and this tab's name. */
export class Identity {
  #browser;
  #tab;
  #isOpen;

  constructor(base, remember, signal) {
    const name = (...parts) => remember !== false && JSON.stringify(["tempoact", base, ...parts]);
    this.#browser = new Memory(name("browser"), "localStorage");
    if (!/^[0-9a-f]{32}$/.test(this.#browser.value)) this.#browser.value = randomId(16);
    this.#tab = new Memory(name(remember, "tab"));
    // A duplicated tab gets a copy of all this, made while the first was open.
    this.#isOpen = new Memory(name(remember, "open"));
    if (!this.#tab.value || this.#isOpen.value) this.renameTab();
    this.#isOpen.value = "yes";
    addEventListener("pageshow", () => (this.#isOpen.value = "yes"), { signal });
    addEventListener("pagehide", () => (this.#isOpen.value = ""), { signal });
  }

  /** Whether another tab, or this one tomorrow, will be known as the same browser. */
  get lasts() {
    return this.#browser.isStored;
  }

  get hello() {
    return { browser: this.#browser.value, tab: this.#tab.value, is_brief: !this.lasts };
  }

  renameTab() {
    this.#tab.value = randomId(8);
  }
}

/** A JPEG file that outlasts a reload too, unless it is large. */
export class PictureMemory {
  file;
  #memory;

  constructor(name) {
    this.#memory = new Memory(name);
    const bytes = Uint8Array.from(this.#memory.value, (each) => each.charCodeAt(0));
    if (bytes.length) this.file = new Blob([bytes], { type: "image/jpeg" });
  }

  async keep(file) {
    this.forget(); // first, or a full storage would leave the picture before
    this.file = file;
    if (file.size > MOST_KEPT_BYTES) return;
    const bytes = new Uint8Array(await file.arrayBuffer());
    if (this.file === file) this.#memory.value = Array.from(bytes, (x) => String.fromCharCode(x)).join("");
  }

  forget() {
    this.file = undefined;
    this.#memory.value = "";
  }
}
