// A job's log on its page. It follows the end until the reader scrolls up, and fetches what the reader comes near.

import { askPart } from "./api.js";
import { h } from "./dom.js";
import { Stretch } from "./stretch.js";
import { Terminal, lineElement } from "./terminal.js";

const NEAR_PX = 600;
const UNASKED_BYTES = 32 * 2 ** 20; // The log fetches this much by itself, to find lines between progress bars.

/** Render the short end of a job's output that the master keeps. */
export function printed(text) {
  const terminal = new Terminal();
  terminal.write(1, new TextEncoder().encode(text));
  return h("div.log", h("div", terminal.shown.map(lineElement)));
}

export class Log {
  #stretch;
  #storage;
  #box;
  #queue = Promise.resolve();
  #following = true;
  #filling = false;
  #allowance = UNASKED_BYTES;
  #scrolledTo = 0;
  /** What the latest answers said: how far the log is known to go, and whether it can still grow. */
  #known = { end: 0, more: false, final: false };

  constructor(path, draw) {
    [this.path, this.draw] = [path, draw];
  }

  get isEmpty() {
    return !this.#stretch?.end;
  }

  get #hasLater() {
    return this.#known.more || this.#stretch.end < this.#known.end;
  }

  /** Fetch new output. The page calls this at each regular update. */
  load() {
    return this.#inTurn(async () => {
      if (!this.#stretch) return this.#fetch({});
      if (this.#known.final && !this.error) return;
      if (!this.#following && this.#stretch.isFull && !this.error) {
        this.#known.more = true; // New output is fetched when the reader comes back down.
        return;
      }
      await this.#fetch({ offset: this.#stretch.end, ...(this.#following && { following: 1 }) });
    });
  }

  /** Only one request may be in flight, since each starts from where the part of the log that is held ends. */
  #inTurn(work) {
    const done = this.#queue.then(work);
    this.#queue = done.catch(() => {});
    return done;
  }

  async #fetch(place, replaces = false) {
    const page = await askPart(this.path, { ...place, storage: this.#storage ?? "" });
    this.error = page.error;
    if (page.error) return;
    this.#storage = page.storage;
    if (page.afresh || replaces) {
      [this.#stretch, this.#following, this.#allowance] = [new Stretch(page), page.afresh, UNASKED_BYTES];
      this.#known.end = 0;
      this.#box?.firstChild?.replaceChildren();
    } else if ("before" in place) {
      this.#stretch.prepend(page);
      if (!this.#following) this.#stretch.trimBottom(this.#rowAt(this.#box.scrollTop + this.#box.clientHeight + 2 * NEAR_PX));
      return;
    } else {
      this.#stretch.append(page);
      this.#stretch.trimTop(this.#following ? Infinity : this.#rowAt(this.#box.scrollTop - 2 * NEAR_PX));
    }
    if (page.offset >= this.#known.end) this.#known = { end: page.offset, more: page.more, final: page.final };
  }

  /** The page that the reader is near, if any. */
  get #wanted() {
    const [box, stretch] = [this.#box, this.#stretch];
    if (!box.isConnected || this.error || this.#allowance <= 0) return null;
    if (this.#hasLater && box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_PX) return { offset: stretch.end };
    return stretch.start > 0 && box.scrollTop < NEAR_PX ? { before: stretch.start } : null;
  }

  async #fill() {
    if (this.#filling) return;
    this.#filling = true;
    try {
      while (this.#wanted) {
        await this.#inTurn(async () => {
          const [place, { start, end }] = [this.#wanted, this.#stretch];
          if (!place) return;
          await this.#fetch(place);
          this.#allowance -= Math.max(start - this.#stretch.start, this.#stretch.end - end, 2 ** 16);
          this.draw();
        });
      }
    } catch (error) {
      if (!error.isGeneral) throw error; // The regular update reports general errors.
    } finally {
      this.#filling = false;
    }
  }

  async #jump(place) {
    await this.#inTurn(() => this.#fetch(place, true)).catch((error) => (this.error = error.message));
    this.draw();
  }

  #goOn() {
    this.#allowance = UNASKED_BYTES;
    this.#fill();
  }

  #onScroll() {
    const box = this.#box;
    if (box.scrollTop === this.#scrolledTo) return; // The script scrolled, not the reader.
    this.#scrolledTo = box.scrollTop;
    this.#following = !this.#hasLater && box.scrollHeight - box.scrollTop - box.clientHeight < 4;
    this.#goOn();
  }

  #lineAt(height) {
    const lines = this.#box.firstChild.children;
    let [low, high] = [0, lines.length - 1];
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      [low, high] = lines[middle].offsetTop <= height ? [middle, high] : [low, middle - 1];
    }
    return lines[low];
  }

  #rowAt(height) {
    return this.#lineAt(height)?.row ?? 0;
  }

  /** Return the controls for the panel's heading. */
  controls() {
    return [
      h("button.link", { key: "start", onclick: () => this.#jump({ offset: 0 }) }, "Start"),
      h("button.link", { key: "end", onclick: () => this.#jump({}) }, "End"),
    ];
  }

  render() {
    const more = (key, label) => this.#allowance <= 0 && h("button.link", { key, onclick: () => this.#goOn() }, label);
    return [
      this.#stretch.start > 0 && more("earlier", "Show earlier output"),
      h("div.log", { key: "log", painted: true, tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Output" }),
      this.#hasLater && more("later", "Show later output"),
    ];
  }

  /** Fill the element that `render` made. Only changed lines are made anew, and what the reader sees stays in place. */
  paint(box) {
    if (!box) return;
    if (box !== this.#box) {
      [this.#box, this.#scrolledTo] = [box, 0];
      box.onscroll = () => this.#onScroll();
      box.append(h("div"));
    }
    const [list, terminal] = [box.firstChild, this.#stretch.terminal];
    const anchor = this.#lineAt(box.scrollTop);
    if (anchor) this.#onScroll(); // The reader may have scrolled, and the event may not have come yet.
    const distance = anchor && box.scrollTop - anchor.offsetTop;
    const elements = terminal.shown.map((line, index) => Object.assign((line.element ??= lineElement(line)), { row: terminal.top + index }));
    const wanted = new Set(elements);
    for (const old of [...list.children]) if (!wanted.has(old)) old.remove();
    let place = list.firstChild;
    for (const element of elements) {
      if (element === place) place = place.nextSibling;
      else list.insertBefore(element, place);
    }
    const same = anchor && elements[anchor.row - terminal.top];
    const top = this.#following ? box.scrollHeight - box.clientHeight : same ? same.offsetTop + distance : 0;
    if (top !== box.scrollTop) box.scrollTop = top;
    this.#scrolledTo = box.scrollTop;
    this.#fill();
  }
}
