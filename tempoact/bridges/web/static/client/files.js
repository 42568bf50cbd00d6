// What the client reads and keeps in the browser.

import { TempoactError } from "./requests.js";

const JPEG_QUALITIES = [0.85, 0.6, 0.3];
const MOST_KEPT_BYTES = 2e6; // the site shares some 5 MB of storage with us

/** Whatever the browser can read becomes a JPEG file that is small enough to upload. */
export async function shrink(file, maxSide, maxBytes) {
  const bitmap = await createImageBitmap(file).catch(() => {
    const name = file.name ?? "the file";
    throw new TempoactError("bad_input", `${name} is not an image that this browser can read`);
  });
  const scale = Math.min(1, maxSide / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((x) => Math.round(x * scale) || 1);
  const canvas = new OffscreenCanvas(width, height);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // in a JPEG, what is transparent would be black
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  for (const quality of JPEG_QUALITIES) {
    const jpeg = await canvas.convertToBlob({ type: "image/jpeg", quality });
    if (jpeg.size <= maxBytes) return jpeg;
  }
  throw new TempoactError("too_large", `the picture does not fit in ${megabytes(maxBytes)}`);
}

export function megabytes(bytes) {
  return `${(bytes / 1e6).toFixed(1)} MB`;
}

/** A value that outlasts a reload of this tab, where the browser allows that. */
export class Memory {
  #name;
  #value;

  /** Without a name, it lasts only as long as the page. */
  constructor(name) {
    this.#name = name;
    this.#value = this.#use((storage) => storage.getItem(name)) ?? "";
  }

  get value() {
    return this.#value;
  }

  set value(value) {
    if (value !== this.#value) this.#use((storage) => storage.setItem(this.#name, value));
    this.#value = value;
  }

  #use(action) {
    try {
      return this.#name ? action(sessionStorage) : undefined;
    } catch {
      return undefined; // in a frame of another site, storage may be blocked
    }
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
