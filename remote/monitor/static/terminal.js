// Turns a stretch of output into the lines that a terminal would show. It can be joined to the stretch before it.
//
// A line is { runs, length, erased }, and a run is [css, text]. Rows are numbered from where the stretch began, and keep
// their numbers as lines are added or dropped at either end.

import { h } from "./dom.js";
import { changed } from "./styles.js";

const WIDTH = 20000; // a longer line goes on in the next one
const HEIGHT = 200; // the most that the cursor can go up
const STDERR = "color: var(--warn)";
const TOKEN = /([^\x00-\x1f\x7f]+)|\x1b\[([0-?]*)[ -/]*([@-~])|\x1b[\]P_^X][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[^]/g;
const UNFINISHED = /\x1b(?:\[[0-?]{0,100}[ -/]?|[\]P_^X][^\x07\x1b\n]{0,4000}\x1b?|[ -/])?$/;
const DECODER = new TextDecoder();

const blank = () => ({ runs: [], length: 0, erased: false });

export class Terminal {
  lines = [blank()];
  top = 0;
  /** `held` has, for each descriptor, the start of a character or a code whose end is yet to come. */
  cursor = { row: 0, column: 0, pen: { css: "" }, held: {} };

  /** Unless the stretch begins at the log's start, the cursor may go up into lines that an earlier stretch will supply. */
  constructor(isAtStart = true) {
    this.highest = isAtStart ? 0 : -HEIGHT;
  }

  write(fd, bytes) {
    const cursor = this.cursor;
    const held = cursor.held[fd] ?? { bytes: [], code: "" };
    const all = new Uint8Array(held.bytes.length + bytes.length);
    all.set(held.bytes);
    all.set(bytes, held.bytes.length);
    const whole = wholeLength(all);
    const text = held.code + DECODER.decode(all.subarray(0, whole));
    const code = text.match(UNFINISHED)?.[0] ?? "";
    cursor.held = { ...cursor.held, [fd]: { bytes: all.slice(whole), code } };
    for (const [token, plain, parameters, command] of text.slice(0, text.length - code.length).matchAll(TOKEN)) {
      if (plain) this.#print(fd === 2 && !cursor.pen.css ? STDERR : cursor.pen.css, plain);
      else if (command) this.#obey(command, parameters);
      else if (token === "\n") this.#move(1, 0);
      else if (token === "\r") cursor.column = 0;
      else if (token === "\b") cursor.column = Math.max(cursor.column - 1, 0);
      else if (token === "\t" && cursor.column >= this.#line.length) this.#print("", " ".repeat(8 - (cursor.column % 8)));
      else if (token === "\t") cursor.column = Math.min(cursor.column + 8 - (cursor.column % 8), WIDTH);
    }
  }

  get #line() {
    return this.lines[this.cursor.row - this.top];
  }

  get bottom() {
    return this.top + this.lines.length - 1;
  }

  #print(css, text) {
    while (text) {
      if (this.cursor.column >= WIDTH) this.#move(1, 0);
      const part = text.slice(0, WIDTH - this.cursor.column);
      put(this.#line, this.cursor.column, css, part);
      this.cursor.column += part.length;
      text = text.slice(part.length);
    }
  }

  #move(rows, column) {
    const cursor = this.cursor;
    cursor.row = Math.max(cursor.row + rows, Math.min(this.highest, this.top), Math.min(this.bottom - HEIGHT, cursor.row));
    cursor.column = Math.min(Math.max(column, 0), WIDTH);
    for (; cursor.row < this.top; this.top--) this.lines.unshift(blank());
    while (cursor.row > this.bottom) this.lines.push(blank());
  }

  #obey(command, parameters) {
    if (!/^[\d;:]*$/.test(parameters)) return;
    const { row, column } = this.cursor;
    const mode = parseInt(parameters) || 0;
    const [steps, down] = [mode || 1, Math.min(mode || 1, this.bottom - row)];
    if (command === "m") this.cursor.pen = changed(this.cursor.pen, parameters);
    else if (command === "A" || command === "F") this.#move(-steps, command === "A" ? column : 0);
    else if (command === "B" || command === "E") this.#move(down, command === "B" ? column : 0);
    else if (command === "C") this.#move(0, column + steps);
    else if (command === "D") this.#move(0, column - steps);
    else if (command === "G") this.#move(0, steps - 1);
    else if (command === "K" && mode === 1) put(this.#line, 0, "", " ".repeat(Math.min(column + 1, this.#line.length)));
    else if (command === "K") erase(this.#line, mode ? 0 : column);
    else if (command === "J" && !mode) this.lines.slice(row - this.top).forEach((line, below) => erase(line, below ? 0 : column));
    // A log has no screen to clear or to jump about in, so what follows goes on a fresh line and nothing is lost.
    else if (command === "H" || command === "f") this.#move(this.bottom - row + (this.lines.at(-1).length ? 1 : 0), 0);
  }

  /** Put the stretch that came just before this one above it. Its cursor stands on what is `row` here. */
  prepend(earlier, row) {
    const shift = row - earlier.cursor.row;
    const top = Math.min(earlier.top + shift, this.top);
    this.lines = Array.from({ length: Math.max(earlier.bottom + shift, this.bottom) - top + 1 }, (_, index) => {
      const [under, over] = [earlier.lines[top + index - shift - earlier.top], this.lines[top + index - this.top]];
      if (!under || !over || over.erased) return over ?? under ?? blank();
      let column = 0;
      for (const [css, text] of over.runs) {
        put(under, column, css, text);
        column += text.length;
      }
      return under;
    });
    this.top = top;
    return shift;
  }

  dropAbove(row) {
    const count = Math.max(Math.min(row, this.cursor.row) - this.top, 0);
    this.lines.splice(0, count);
    this.top += count;
  }

  /** Go back to an earlier cursor. Writing the same output again then gives the same lines. */
  rewind(cursor) {
    this.lines.length = cursor.row - this.top + 1;
    this.cursor = { ...cursor };
  }

  /** This leaves out the empty line on which the next output will go. */
  get shown() {
    return this.lines.at(-1).length ? this.lines : this.lines.slice(0, -1);
  }
}

export const lineElement = (line) => h("div", line.runs.map(([style, text]) => (style ? h("span", { style }, text) : text)));

/** Return the number of bytes, not counting an incomplete UTF-8 character at their end. */
function wholeLength(bytes) {
  for (let back = 1; back <= 3; back++) {
    const byte = bytes.at(-back);
    if (byte >= 0xc0) return bytes.length - (back < (byte >= 0xf0 ? 4 : byte >= 0xe0 ? 3 : 2) ? back : 0);
  }
  return bytes.length;
}

function cut(runs, from, to) {
  let column = 0;
  return runs.map(([css, text]) => {
    column += text.length;
    return [css, text.slice(Math.max(from - column + text.length, 0), Math.max(to - column + text.length, 0))];
  }).filter(([, text]) => text);
}

function put(line, column, css, text) {
  if (!text) return;
  if (column > line.length) put(line, line.length, "", " ".repeat(column - line.length));
  const after = column + text.length < line.length ? cut(line.runs, column + text.length, line.length) : [];
  if (column < line.length) line.runs = column ? cut(line.runs, 0, column) : [];
  if (line.runs.at(-1)?.[0] === css) line.runs.at(-1)[1] += text;
  else line.runs.push([css, text]);
  for (const run of after) line.runs.push(run);
  [line.length, line.element] = [Math.max(line.length, column + text.length), null];
}

function erase(line, column) {
  Object.assign(line, { runs: cut(line.runs, 0, column), length: Math.min(line.length, column), erased: true, element: null });
}
