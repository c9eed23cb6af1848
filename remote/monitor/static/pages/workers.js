// Every worker with its GPUs, and one worker with its jobs.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { count, date, duration, heldValues, number, percent, sentence, size, sizeOf } from "../format.js";
import { ago, badge, choices, empty, facts, heading, jobName, link, meter, panel, search, throttle } from "../parts.js";
import { jobList } from "./jobs.js";

const isFree = (gpu) => !gpu.job_count && !gpu.outsider && !gpu.lost;
const needsALook = (gpu) => gpu.lost || gpu.idle_s || gpu.outsider || lacksSignal(gpu);
export const isGone = ({ state }) => state === "dead" || state === "left";
export const lacksSignal = (gpu) => gpu.throttle?.state === "no_signal";
export const endsIn = ({ ends_at }, now) => h("time", { title: date(ends_at) }, `ends in ${duration(ends_at - now)}`);
const FILTERS = [
  ["", "All", () => true],
  ["gpu", "A GPU free", ({ state, cards }) => state === "ready" && cards.some(isFree)],
  ["shared", "A GPU shared", ({ cards }) => cards.some((gpu) => gpu.throttle)],
  ["trouble", "Needs a look", ({ state, cards }) => !["ready", "left"].includes(state) || cards.some(needsALook)],
];
const rank = ({ state, cards }) => (state === "left" ? 3 : state !== "ready" ? 0 : cards.length ? 1 : 2);
const WORKERS_DRAWN = 200;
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
      h("div.tools", { key: "tools" }, search(view, "Search hosts, GPUs and users"),
        choices(view, "show", FILTERS.map(([name, label, test]) => [name, label, number(found.filter(test).length)]))),
      shown.slice(0, WORKERS_DRAWN).map((worker) => machine(worker, now)),
      shown.length > WORKERS_DRAWN &&
        h("div.panel", { key: "rest" }, empty(`Search to find the other ${count(shown.length - WORKERS_DRAWN, "worker")}.`)),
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
        ["Resources booked", !isGone(worker) &&
          Object.entries(worker.resources).map(([name, one]) => `${name}: ${one.booked} of ${one.total}`).join(", ")],
        ["Values held", !isGone(worker) && heldValues(worker.values)],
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
        !gone && worker.values.count > 0 && h("span.quiet", { title: heldValues(worker.values) }, `${size(worker.values.memory)} of values`),
        worker.origin && h("span.quiet", worker.origin),
        !gone && worker.ends_at && h("span.quiet", endsIn(worker, now))),
      gone ? h("p.cause", sentence(worker.reason)) : [
        meter("CPUs booked", cpu.booked, cpu.total, `${number(cpu.booked)} / ${number(cpu.total)}`),
        meter("Load", worker.cpu_percent, 100, `${Math.round(worker.cpu_percent)}%`, "used"),
        meter("Memory", worker.memory_used, memory, sizeOf(worker.memory_used, memory), "used"),
      ]),
    !gone && worker.reason && h("p.notice", sentence(`it ${worker.reason}`), worker.state === "draining" && " Its jobs go on, and it takes no new one."),
    worker.cards.length > 0 && h("div.gpus", { key: "gpus" }, worker.cards.map((one) => gpuTile(one, worker))));
}

function gpuTile(gpu, worker) {
  const mark = gpu.lost ? ".bad" : gpu.idle_s ? ".warn" : gpu.outsider ? ".odd" : gpu.job_count ? "" : ".free";
  const others = gpu.job_count - gpu.jobs.length;
  const memory = gpu.memory_used == null ? `? / ${size(gpu.memory)}` : sizeOf(gpu.memory_used, gpu.memory);
  return h(`div.gpu${mark}`, { key: gpu.index },
    h("div.model", h("strong", `GPU ${gpu.index}`), h("span.quiet", { title: gpu.model }, gpu.model),
      gpu.temperature != null && h(gpu.temperature >= 85 ? "span.hot" : "span.quiet", `${gpu.temperature} °C`)),
    meter("Busy", gpu.utilisation ?? 0, 100, gpu.utilisation == null ? "unknown" : `${gpu.utilisation}%`, "used"),
    meter("Memory", gpu.memory_used ?? 0, gpu.memory, memory, "used"),
    h("div.occupants",
      gpu.lost && badge("lost", "bad"),
      gpu.idle_s > 0 && badge(`booked but idle for ${duration(gpu.idle_s)}`, "warn"),
      gpu.outsider && badge(`outside process: ${size(gpu.memory_outside)}`, "odd"),
      gpu.jobs.map((job) => h("span", jobName(job), h("span.quiet", ` · ${job.user}`))),
      others > 0 && h("span.quiet", `and ${others} more`),
      gpu.booked > 0 && gpu.booked < 1 && h("span.quiet", `${percent(gpu.booked)} booked`),
      isFree(gpu) && (worker.state === "ready" ? badge("free", "good") : badge("empty"))),
    gpu.throttle && throttle(gpu.throttle));
}
