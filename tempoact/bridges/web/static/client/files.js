// The files that a player gives.

import { TempoactError } from "./requests.js";

const JPEG_QUALITIES = [0.85, 0.6, 0.3];
const SAMPLE_SIDE = 64;
const LIGHT = 200; // of 255: a drawing that is lighter would vanish on white

/** Whatever the browser can read becomes a JPEG file that is small enough to upload. */
export async function shrink(file, maxSide, maxBytes) {
  const bitmap = await createImageBitmap(file).catch(() => {
    const name = file.name ?? "the file";
    throw new TempoactError("bad_input", `${name} is not an image that this browser can read`);
  });
  const scale = Math.min(1, maxSide / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((x) => Math.round(x * scale) || 1);
  const context = paint(bitmap, width, height);
  bitmap.close();
  const ground = isLight(context.canvas) ? "black" : "white"; // a JPEG has nothing transparent
  Object.assign(context, { globalCompositeOperation: "destination-over", fillStyle: ground });
  context.fillRect(0, 0, width, height);
  for (const quality of JPEG_QUALITIES) {
    const jpeg = await new Promise((resolve) => context.canvas.toBlob(resolve, "image/jpeg", quality));
    if (jpeg?.size <= maxBytes) return jpeg;
  }
  throw new TempoactError("too_large", `the picture does not fit in ${megabytes(maxBytes)}`);
}

/** A file that has been moved or changed since it was chosen would break the connection. */
export async function readSave(file, maxBytes) {
  if (!(file instanceof Blob)) throw new TempoactError("bad_input", "a save must be a file");
  if (file.size > maxBytes) {
    const text = `the file has ${megabytes(file.size)}; a save may have ${megabytes(maxBytes)}`;
    throw new TempoactError("too_large", text);
  }
  const bytes = await file.arrayBuffer().catch(() => {
    throw new TempoactError("bad_input", "the file cannot be read");
  });
  return new Blob([bytes]);
}

function megabytes(bytes) {
  return `${(bytes / 1e6).toFixed(1)} MB`;
}

function paint(image, width, height) {
  const context = Object.assign(document.createElement("canvas"), { width, height }).getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, width, height);
  return context;
}

function isLight(image) {
  const { data } = paint(image, SAMPLE_SIDE, SAMPLE_SIDE).getImageData(0, 0, SAMPLE_SIDE, SAMPLE_SIDE);
  let excess = 0;
  for (let at = 0; at < data.length; at += 4) {
    excess += data[at + 3] * (0.3 * data[at] + 0.59 * data[at + 1] + 0.11 * data[at + 2] - LIGHT);
  }
  return excess > 0;
}
