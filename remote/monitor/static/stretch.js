// The part of a log that the page holds. It grows a page at a time at either end, and is cut back at the other.

import { Terminal } from "./terminal.js";

const MOST_LINES = 6000;
const MOST_CHARACTERS = 3_000_000;
const LONGEST_HEAD = 128 * 1024;
const NEW_LINE = [[1, Uint8Array.of(10)]];

function decoded([fd, base64]) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return [fd, bytes];
}

/** A page can start within a line, a character or a code. Its head, up to the first line's end, waits for the page before. */
function split({ pieces, start }) {
  const all = pieces.map(decoded);
  if (!start) return [[], all];
  for (let index = 0, size = 0; index < all.length && size < LONGEST_HEAD; size += all[index++][1].length) {
    const [fd, bytes] = all[index];
    const end = bytes.findIndex((byte) => byte === 10 || byte === 13) + 1;
    if (end) return [[...all.slice(0, index), [fd, bytes.subarray(0, end)]], [[fd, bytes.subarray(end)], ...all.slice(index + 1)]];
  }
  return [NEW_LINE, all];
}

export class Stretch {
  /** Where pages meet, oldest first, as { offset, cursor }. The stretch runs from the first to the last. */
  #marks;
  #head;

  constructor(page) {
    const [head, rest] = split(page);
    this.terminal = new Terminal(!page.start);
    [this.#head, this.#marks] = [head, [this.#mark(page.start)]];
    this.#write(rest, page.offset);
  }

  get start() {
    return this.#marks[0].offset;
  }

  get end() {
    return this.#marks.at(-1).offset;
  }

  get isFull() {
    const { lines } = this.terminal;
    return lines.length > MOST_LINES || lines.reduce((sum, line) => sum + line.length, 0) > MOST_CHARACTERS;
  }

  append(page) {
    if (page.offset > this.end) this.#write(page.pieces.map(decoded), page.offset);
  }

  prepend(page) {
    const [head, rest] = split(page);
    const earlier = new Terminal(!page.start);
    const first = { ...earlier.cursor };
    for (const piece of rest) earlier.write(...piece);
    const last = { ...earlier.cursor };
    for (const piece of this.#head) earlier.write(...piece);
    const shift = this.terminal.prepend(earlier, this.#marks[0].cursor.row);
    this.#marks[0].cursor = { ...last, row: last.row + shift };
    this.#marks.unshift({ offset: page.start, cursor: { ...first, row: first.row + shift } });
    this.#head = head;
  }

  /** The two methods below drop whole pages, but none that has a row from `first` to `last`, which the reader sees. */
  trimTop(first) {
    while (this.#marks.length > 2 && this.#marks[1].cursor.row < first && this.isFull) {
      this.#marks.shift();
      this.terminal.dropAbove(this.#marks[0].cursor.row);
      this.#head = [];
    }
  }

  trimBottom(last) {
    while (this.#marks.length > 2 && this.#marks.at(-2).cursor.row > last && this.isFull) {
      this.#marks.pop();
      this.terminal.rewind(this.#marks.at(-1).cursor);
    }
  }

  #mark(offset) {
    return { offset, cursor: { ...this.terminal.cursor } };
  }

  #write(pieces, end) {
    for (const piece of pieces) this.terminal.write(...piece);
    // A progress bar adds a page every second and never a line, and one mark will do for all of those.
    if (this.#marks.length > 2 && this.#marks.at(-2).cursor.row === this.terminal.cursor.row) this.#marks.pop();
    this.#marks.push(this.#mark(end));
  }
}
