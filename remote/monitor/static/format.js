// Numbers, sizes and times in words.

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "short" });
const DATE = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium" });

export const number = (value) => NUMBER.format(value);
export const rough = (value) => number(value >= 100 ? Math.round(value) : Math.round(value * 10) / 10);
export const percent = (part) => `${Math.round(100 * part)}%`;
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const clock = (time) => CLOCK.format(time * 1000);
export const date = (time) => DATE.format(time * 1000);
/** The time of day, with the date unless that is today. */
export const moment = (time, now) => (DAY.format(time * 1000) === DAY.format(now * 1000) ? clock(time) : `${DAY.format(time * 1000)}, ${clock(time)}`);
/** The items of a sweep often differ only at their ends, so it is the middle that is left out. */
export const shortened = (text, most = 240) => (text.length > most ? `${text.slice(0, most / 2)} … ${text.slice(-most / 2)}` : text);
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${rough(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** "12 / 80 GiB" */
export function sizeOf(part, whole) {
  const [, unit] = size(whole).split(" ");
  return `${rough(part / 1024 ** ["B", "KiB", "MiB", "GiB", "TiB"].indexOf(unit))} / ${size(whole)}`;
}

export function duration(seconds) {
  const s = Math.floor(Math.max(seconds, 0));
  if (s < 60) return `${s} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min`;
  if (s < 86400) return `${Math.floor(s / 3600)} h ${Math.floor((s % 3600) / 60)} min`;
  return `${Math.floor(s / 86400)} d ${Math.floor((s % 86400) / 3600)} h`;
}

/** As `duration`, for a time that may be far under a second. */
export function fineDuration(seconds) {
  if (seconds >= 60) return duration(seconds);
  return seconds >= 1 ? `${rough(seconds)} s` : seconds >= 1e-3 ? `${rough(seconds * 1e3)} ms` : `${rough(seconds * 1e6)} µs`;
}

/** "3 values: 12 MiB in memory, 1 GiB on disk", or "" if there are none. */
export const heldValues = ({ count: many, memory, disk }) =>
  many ? `${count(many, "value")}: ${size(memory)} in memory${disk ? `, ${size(disk)} on disk` : ""}` : "";

/** How long a job has waited, or else how long its latest attempt has run. */
export const jobDuration = (job, now) =>
  duration((job.ended_at ?? now) - (job.state === "queued" ? job.submitted_at : (job.started_at ?? job.submitted_at)));
