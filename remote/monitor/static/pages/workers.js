// Every worker with its cards, and one worker with its jobs.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { count, date, duration, number, percent, sentence, size, sizeOf } from "../format.js";
import { ago, badge, choices, empty, facts, heading, jobName, link, meter, panel, search, throttle } from "../parts.js";
import { jobList } from "./jobs.js";

const isFree = (card) => !card.job_count && !card.outsider && !card.lost;
const needsALook = (card) => card.lost || card.idle_s || card.outsider || lacksSignal(card);
export const isGone = ({ state }) => state === "dead" || state === "left";
export const lacksSignal = (card) => card.throttle?.state === "no_signal";
export const endsIn = ({ ends_at }, now) => h("time", { title: date(ends_at) }, `ends in ${duration(ends_at - now)}`);
const FILTERS = [
  ["", "All", () => true],
  ["gpu", "A GPU free", ({ state, cards }) => state === "ready" && cards.some(isFree)],
  ["shared", "A GPU shared", ({ cards }) => cards.some((card) => card.throttle)],
  ["trouble", "Needs a look", ({ state, cards }) => !["ready", "left"].includes(state) || cards.some(needsALook)],
];
const rank = ({ state, cards }) => (state === "left" ? 3 : state !== "ready" ? 0 : cards.length ? 1 : 2);
const NATURAL = new Intl.Collator("en", { numeric: true });

export const byHost = (a, b) => NATURAL.compare(a.hostname, b.hostname);
export const howToJoin = (address) =>
  empty("No worker is here. Add a machine with ", h("code", `xparl connect --address ${address}`));

export function workers(view) {
  function render({ workers: found, any, address, now }) {
    const [, , wanted] = FILTERS.find(([name]) => name === view.query.show) ?? FILTERS[0];
    const shown = found.filter(wanted).sort((a, b) => rank(a) - rank(b) || byHost(a, b));
    return [
      heading("Workers"),
      h("div.tools", { key: "tools" }, search(view, "Search hosts, cards and users"),
        choices(view, "show", FILTERS.map(([name, label, test]) => [name, label, number(found.filter(test).length)]))),
      shown.map((worker) => machine(worker, now)),
      !shown.length && h("div.panel", any ? empty("No worker matches.") : howToJoin(address)),
    ];
  }
  return { title: "Workers", load: () => ask("workers", { q: view.query.q ?? "" }), render };
}

export function worker(view) {
  const list = jobList(view, { worker: view.id });
  return {
    title: "Worker",
    async load() {
      const [one, jobs] = await Promise.all([ask(`workers/${encodeURIComponent(view.id)}`), list.load()]);
      return { ...one, jobs };
    },
    render: ({ worker, jobs, now }) => [
      heading(worker.hostname, h("code.quiet", worker.id)),
      machine(worker, now),
      panel("Details", null, facts(
        ["Address", `${worker.ip}:${worker.port}`],
        ["Started by", worker.origin],
        ["Ends", worker.ends_at && date(worker.ends_at)],
        ["Process id", worker.pid],
        ["xparl", worker.version],
        ["Python", worker.python],
        ["Memory booked", !isGone(worker) && sizeOf(worker.memory.booked, worker.memory.total)],
        ["Job slots", number(worker.slots.total)])),
      list.render(jobs),
    ],
  };
}

function machine(worker, now) {
  const { cpu } = worker;
  const [gone, memory] = [isGone(worker), worker.machine_memory || worker.memory.total];
  return h(`article.panel.machine.${worker.state}`, { key: worker.id, "aria-label": worker.hostname },
    h("div.summary",
      h("div.title", h("h2", link("workers", worker.id, worker.hostname)), badge(worker.state),
        h("span.quiet", gone ? ago(worker.gone_at, now) : count(worker.job_count, "job")),
        worker.origin && h("span.quiet", worker.origin),
        !gone && worker.ends_at && h("span.quiet", endsIn(worker, now))),
      gone ? h("p.cause", sentence(worker.reason)) : [
        meter("CPUs booked", cpu.booked, cpu.total, `${number(cpu.booked)} / ${number(cpu.total)}`),
        meter("Load", worker.cpu_percent, 100, `${Math.round(worker.cpu_percent)}%`, "used"),
        meter("Memory", worker.memory_used, memory, sizeOf(worker.memory_used, memory), "used"),
      ]),
    !gone && worker.reason && h("p.notice", sentence(`it ${worker.reason}`), worker.state === "draining" && " Its jobs go on, and it takes no new one."),
    worker.cards.length > 0 && h("div.cards", { key: "cards" }, worker.cards.map((one) => card(one, worker))));
}

function card(card, worker) {
  const mark = card.lost ? ".bad" : card.idle_s ? ".warn" : card.outsider ? ".odd" : card.job_count ? "" : ".free";
  const others = card.job_count - card.jobs.length;
  const memory = card.memory_used == null ? `? / ${size(card.memory)}` : sizeOf(card.memory_used, card.memory);
  return h(`div.card${mark}`, { key: card.index },
    h("div.model", h("strong", `GPU ${card.index}`), h("span.quiet", { title: card.model }, card.model),
      card.temperature != null && h(card.temperature >= 85 ? "span.hot" : "span.quiet", `${card.temperature} °C`)),
    meter("Busy", card.utilisation ?? 0, 100, card.utilisation == null ? "unknown" : `${card.utilisation}%`, "used"),
    meter("Memory", card.memory_used ?? 0, card.memory, memory, "used"),
    h("div.tenants",
      card.lost && badge("lost", "bad"),
      card.idle_s > 0 && badge(`booked but idle for ${duration(card.idle_s)}`, "warn"),
      card.outsider && badge(`outside process: ${size(card.memory_outside)}`, "odd"),
      card.jobs.map((job) => h("span", jobName(job), h("span.quiet", ` · ${job.user}`))),
      others > 0 && h("span.quiet", `and ${others} more`),
      card.booked > 0 && card.booked < 1 && h("span.quiet", `${percent(card.booked)} booked`),
      isFree(card) && (worker.state === "ready" ? badge("free", "good") : badge("empty"))),
    card.throttle && throttle(card.throttle));
}
