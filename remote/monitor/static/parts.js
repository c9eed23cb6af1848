// The pieces that pages are made of.

import { h } from "./dom.js";
import { date, duration, percent, sentence, shortened } from "./format.js";

const TONES = {
  running: "good", ready: "good", queued: "warn", away: "warn", draining: "warn", unavailable: "warn",
  failed: "bad", dead: "bad", high: "high", low: "low",
};

export const address = (page, id) => `#/${page}/${encodeURIComponent(id)}`;
export const link = (page, id, ...text) => h("a", { href: address(page, id) }, text);
export const jobName = (job) =>
  h("span", { title: `${job.name} ${job.item ?? ""}`.trim() }, priority(job), link("jobs", job.id, job.name), job.item && h("span.quiet", ` ${shortened(job.item)}`));
export const jobsLink = (query, ...text) => h("a", { href: `#/jobs?${new URLSearchParams(query)}` }, text);
export const badge = (text, tone = TONES[text] ?? "plain") => h(`span.badge.${tone}`, text);
export const priority = (job) => job.priority !== "normal" && [badge(job.priority), " "];
export const state = (job) => [
  badge(job.state),
  job.rerun_as && [" ", h("a.badge.plain", { href: address("jobs", job.rerun_as), title: "Go to its copy" }, "was rerun")],
];
export const empty = (...text) => h("p.empty", text);
export const ago = (time, now) => h("time", { title: date(time) }, `${duration(now - time)} ago`);
export const heading = (title, ...rest) => h("div.heading", { key: "heading" }, h("h1", title), rest);

export const panel = (title, aside, ...body) =>
  h("section.panel", { key: title, "aria-label": title }, h("header", h("h2", title), aside && h("div.aside", aside)), body);

export function bar(part, whole, kind = "booked") {
  const percent = whole ? Math.min((100 * part) / whole, 100) : 0;
  return h(`span.bar.${kind}`, { "aria-hidden": "true" }, h("span", { style: `width: ${percent.toFixed(1)}%` }));
}

export const meter = (label, part, whole, text, kind) =>
  h("div.meter", h("span.quiet", label), bar(part, whole, kind), h("span.figure", text));

/** How a GPU's low job is held back for its high one. In the usual state the note only repeats the figures. */
export const throttle = ({ state, share, speed, note }) =>
  h("div.throttle", { key: "throttle" },
    meter("High's speed", speed ?? 0, 1, speed == null ? "unknown" : `${percent(speed)} of alone`),
    meter("Low's share", share, 1, `${percent(share)} of time`, "used"),
    state !== "sharing" && h(state === "no_signal" ? "p.caution" : "p.quiet", sentence(`the low job ${note}`)));

/** Rows of [label, value]; those without a value are left out. */
export const facts = (...rows) =>
  h("dl.facts", rows.filter(([, value]) => value).map(([label, value]) => h("div", { key: label }, h("dt", label), h("dd", value))));

/** A column is { title, cell(row), kind: classes such as ".figure.wide", sorted: its aria-sort }. */
export function table(columns, rows, keyOf) {
  const head = columns.map(({ title, kind = "", sorted }) => h(`th${kind}`, { scope: "col", "aria-sort": sorted }, title));
  const body = rows.map((row) => h("tr", { key: keyOf(row) }, columns.map(({ cell, kind = "" }) => h(`td${kind}`, cell(row)))));
  return h("div.scroll", { key: "table" }, h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export const search = (view, label) =>
  h("input", {
    key: "search",
    type: "search",
    placeholder: `${label}  ( / )`,
    "aria-label": label,
    value: view.query.q ?? "",
    oninput: (event) => view.setQuery({ q: event.target.value, page: "" }),
  });

/** Buttons of which one is pressed. An option is [value, label, count]. */
export const choices = (view, name, options) =>
  h("div.choices", { key: name, role: "group", "aria-label": `Filter by ${name}` },
    options.map(([value, label, count]) =>
      h("button", {
        key: value,
        "aria-pressed": String((view.query[name] ?? "") === value),
        onclick: () => view.setQuery({ [name]: value, page: "" }),
      }, label, " ", h("span.quiet", count))));
