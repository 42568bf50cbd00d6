// Turns a chunk's frames into bitmaps: H.264 through WebCodecs, and JPEG as images.

const BASELINE = "avc1.42C01E";

/** WebCodecs exists only on localhost and over TLS, and some builds of it lack H.264. */
export async function decodesH264() {
  const support = await globalThis.VideoDecoder?.isConfigSupported({ codec: BASELINE });
  return support?.supported ?? false;
}

export class Decoder {
  #onError;
  #video;
  #codec;
  #wanted = new Map(); // by timestamp: takes that frame's bitmap
  #timestamp = 0;

  constructor(onError) {
    this.#onError = onError;
  }

  /** Every frame is decoded, and `take(offset, bitmap)` gets those from `first` on. */
  decode({ codec, key, parts, width, height }, first, take) {
    parts.forEach((data, offset) => {
      const show = (image) =>
        createImageBitmap(image, 0, 0, width, height).then((x) => take(offset, x), this.#onError);
      if (codec === "jpeg") {
        if (offset >= first) show(new Blob([data]));
        return;
      }
      const type = key && !offset ? "key" : "delta";
      if (type === "key" && codec !== this.#codec) this.#configure(codec);
      if (this.#video?.state !== "configured") return;
      const timestamp = ++this.#timestamp;
      if (offset >= first) this.#wanted.set(timestamp, show);
      this.#video.decode(new EncodedVideoChunk({ type, timestamp, data }));
    });
  }

  /** The next chunk must be a key one. */
  reset() {
    if (this.#video?.state === "configured") this.#video.close();
    this.#video = this.#codec = undefined;
    this.#wanted.clear();
  }

  #configure(codec) {
    this.#codec = codec;
    this.#video ??= new VideoDecoder({
      // A hardware decoder has few frames to lend, and stops while they are held.
      output: async (frame) => {
        const show = this.#wanted.get(frame.timestamp);
        this.#wanted.delete(frame.timestamp);
        await show?.(frame);
        frame.close();
      },
      error: (error) => {
        this.reset();
        this.#onError(error);
      },
    });
    this.#video.configure({ codec, optimizeForLatency: true });
  }
}
