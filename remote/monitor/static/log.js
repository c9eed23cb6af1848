// The end of a job's log, as a terminal would show it.

import { askPart } from "./api.js";
import { h } from "./dom.js";

const LINES = 2000;
const LINE_LENGTH = 4000;
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

export class Log {
  #lines = [];
  #place = {};
  #decoders = {};
  #serial = 0;

  constructor(path) {
    this.path = path;
  }

  async load() {
    if (this.final) return;
    const part = await askPart(this.path, this.#place);
    this.error = part.error;
    if (part.error) return;
    if (part.afresh) [this.#lines, this.#decoders, this.cut] = [[], {}, part.cut];
    for (const [fd, base64] of part.pieces) {
      const bytes = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
      this.#add(fd, (this.#decoders[fd] ??= new TextDecoder()).decode(bytes, { stream: true }));
    }
    if (this.#lines.length > LINES) [this.#lines, this.cut] = [this.#lines.slice(-LINES), true];
    this.#place = { offset: part.offset, storage: part.storage };
    this.final = part.final;
  }

  #add(fd, text) {
    for (const piece of text.match(/[^\n]*\n|[^\n]+/g) ?? []) {
      let line = this.#lines.at(-1);
      if (!line || line.ended || line.fd !== fd) this.#lines.push((line = { key: this.#serial++, fd, text: "" }));
      line.ended = piece.endsWith("\n");
      const whole = line.text + piece.replace("\n", "");
      // A progress bar returns to the start of its line, and only its latest state counts.
      line.text = whole.slice(whole.replace(/\r+$/, "").lastIndexOf("\r") + 1).replace(/\r+$/, "\r").slice(-LINE_LENGTH);
    }
  }

  get isEmpty() {
    return !this.#lines.length;
  }

  /** The style sheet keeps it at its end until the reader scrolls up. */
  render() {
    return h("div.log", { key: "log", tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" },
      h("div",
        this.cut && h("div.quiet", { key: "cut" }, "… earlier output is in the download"),
        this.#lines.map(({ key, fd, text }) => h(fd === 2 ? "div.stderr" : "div", { key }, text.replace(ESCAPES, "").replace("\r", "")))));
  }
}
