// What is free, who is using it, what is stuck, and what just died.

import { ask } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { count, duration, jobDuration, number, percent, sentence, size } from "../format.js";
import { address, ago, badge, bar, empty, jobName, jobsLink, link, panel, table } from "../parts.js";
import { byHost, endsIn, howToJoin, isGone, lacksSignal } from "./workers.js";

const EVENTS = {
  joined: ["joined", "good", "workers"],
  lost: ["died", "bad", "workers"],
  left: ["left", "plain", "workers"],
  draining: ["draining", "warn", "workers"],
  resumed: ["resumed", "good", "workers"],
  failed: ["failed", "bad", "jobs"],
  cancelled: ["cancelled", "plain", "jobs"],
  restart: ["restarted", "warn", "jobs"],
};
const RECENT_DEATH_S = 3600;
const SHARED_CARDS_LISTED = 8;
const TILES_DRAWN = 1000;
const TROUBLES_LISTED = 200;

export function overview(view) {
  const pointer = {
    time: null,
    set(time) {
      pointer.time = time;
      view.draw();
    },
  };
  return {
    title: "Overview",
    load: () => ask("overview"),
    render: (data) => [
      h("h1.unseen", "Overview"),
      h("div.resources",
        resource(data, "CPUs", "cpu", number, pointer),
        resource(data, "GPUs", "gpu", number, pointer),
        resource(data, "Memory", "memory", size, pointer)),
      h("div.columns", h("div", holders(data), waiting(data), sharing(data)), h("div", workers(data), events(data))),
    ],
  };
}

function resource({ history, now }, title, name, show, pointer) {
  const [total, booked, used, free] = history.samples.at(-1)[name];
  const taken = name === "memory" && used > booked ? used : booked; // few jobs book the memory that they use
  if (!history.samples.some((sample) => sample[name][0])) {
    return panel(title, null, h("p.headline.quiet", h("strong", "None")),
      empty(name === "gpu" ? ["Workers offer theirs with ", h("code", "--gpu_num all")] : "No worker offers any."));
  }
  return panel(title, total > 0 && `${Math.min(Math.round((100 * taken) / total), 100)}% ${taken === booked ? "booked" : "in use"}`,
    h("p.headline", h("strong", show(free)), ` free of ${show(total)}`),
    chart(history, name, show, now, pointer));
}

function holders({ holders, counts, history }) {
  const latest = history.samples.at(-1);
  const share = (title, name) => ({
    title,
    kind: ".share",
    cell: (holder) => h("div", h("span", number(holder[name])), bar(holder[name], latest[name][0])),
  });
  const columns = [
    { title: "User", kind: ".name", cell: ({ user }) => jobsLink({ user }, user) },
    share("CPUs", "cpu"),
    latest.gpu[0] > 0 && share("GPUs", "gpu"),
    { title: "Memory", kind: ".figure.wide", cell: ({ memory }) => (memory ? size(memory) : "–") },
    { title: "Running", kind: ".figure", cell: ({ running }) => number(running) },
    { title: "Waiting", kind: ".figure.wide", cell: ({ queued }) => (queued ? number(queued) : "–") },
  ];
  const totals = [
    jobsLink({ state: "running" }, count(counts.running, "running job")),
    " · ",
    h("a", { href: "#/clients" }, count(counts.clients, "client")),
  ];
  return panel("Who holds what", totals,
    holders.length ? table(columns.filter(Boolean), holders, ({ user }) => user) : empty("Nobody is using the cluster."));
}

function sharing({ workers }) {
  const shared = workers.toSorted(byHost).flatMap((worker) => worker.cards.filter((gpu) => gpu.throttle).map((gpu) => ({ worker, ...gpu })));
  const tenant = (title, priority) => ({
    title,
    kind: ".name.apart",
    cell({ jobs }) {
      const job = jobs.find((job) => job.priority === priority);
      return job && jobName({ ...job, priority: "normal" }); // the column's title says it
    },
  });
  const columns = [
    { title: "GPU", cell: ({ worker, index }) => [link("workers", worker.id, worker.hostname), h("span.quiet", ` GPU ${index}`)] },
    tenant("High job", "high"),
    { title: "Its speed", kind: ".figure", cell: ({ throttle }) => (throttle.speed == null ? "unknown" : percent(throttle.speed)) },
    tenant("Low job", "low"),
    { title: "Its share", kind: ".figure", cell: ({ throttle }) => h("span", { title: sentence(`it ${throttle.note}`) }, percent(throttle.share)) },
  ];
  return shared.length > 0 && panel("Shared GPUs", h("a", { href: "#/workers?show=shared" }, count(shared.length, "GPU")),
    table(columns, shared.slice(0, SHARED_CARDS_LISTED), ({ worker, index }) => `${worker.id}/${index}`));
}

const item = (key, mark, text, when) => h("li", { key }, mark, h("div", text), h("span.when", when));
const list = (items) => h("ul.items", { key: "items" }, items);
const more = (total) => total > 1 && [" ", h("span.more", `+${number(total - 1)} alike`)];

function waiting({ waiting, counts, now }) {
  const items = waiting.map(({ first, count }) =>
    item(first.id, null, [
      link("jobs", first.id, first.name), more(count), h("span.quiet", ` · ${first.user}`),
      h("p.clamp", { title: first.reason }, sentence(first.reason)),
    ], jobDuration(first, now)));
  return panel("Waiting", counts.queued > 0 && jobsLink({ state: "queued" }, count(counts.queued, "request")),
    items.length ? list(items) : empty("Nothing is waiting."));
}

function workers({ workers, address, now }) {
  const shown = workers.filter((worker) => !isGone(worker) || (worker.state === "dead" && now - worker.gone_at < RECENT_DEATH_S));
  const alive = workers.filter((worker) => !isGone(worker));
  const ready = alive.filter(({ state }) => state === "ready");
  const items = troubles(shown, now);
  return panel("Workers", h("a", { href: "#/workers" }, `${number(ready.length)} ready`),
    !alive.length && howToJoin(address),
    shown.length > 0 && h("div.tiles", { key: "tiles", "aria-hidden": "true" },
      shown.slice(0, TILES_DRAWN).sort(byHost).map(tile),
      h("small.quiet", "each fills as it is booked", shown.length > TILES_DRAWN && `; ${number(TILES_DRAWN)} of ${number(shown.length)} are shown`)),
    items.length ? list(items.slice(0, TROUBLES_LISTED)) : alive.length > 0 && empty("All is well."),
    items.length > TROUBLES_LISTED && empty(h("a", { href: "#/workers?show=trouble" }, `and ${number(items.length - TROUBLES_LISTED)} more`)));
}

function troubles(workers, now) {
  const about = (worker, key, mark, text, when) =>
    item(`${worker.id}/${key}`, mark, [link("workers", worker.id, worker.hostname), " ", text], when);
  const gpus = workers.flatMap((worker) => worker.cards.map((gpu) => [worker, gpu]));
  const users = (gpu) => [...new Set(gpu.jobs.map((job) => job.user))].join(", ");
  return [
    ...workers.filter(({ state }) => state === "dead").map((worker) =>
      about(worker, "", badge("dead"), worker.reason.replace(`the worker on ${worker.hostname} `, ""), ago(worker.gone_at, now))),
    ...workers.filter(({ state }) => state !== "dead" && state !== "ready").map((worker) =>
      about(worker, "", badge(worker.state), worker.reason, worker.ends_at && endsIn(worker, now))),
    ...gpus.filter(([, gpu]) => gpu.lost).map(([worker, gpu]) =>
      about(worker, `lost/${gpu.index}`, badge("lost", "bad"), `has lost GPU ${gpu.index}, which does not answer`)),
    ...gpus.filter(([, gpu]) => lacksSignal(gpu)).map(([worker, gpu]) =>
      about(worker, `signal/${gpu.index}`, badge("no signal", "warn"), `has a low job on GPU ${gpu.index} that ${gpu.throttle.note}`)),
    ...gpus.filter(([, gpu]) => gpu.idle_s).map(([worker, gpu]) =>
      about(worker, `idle/${gpu.index}`, badge("idle", "warn"),
        `has GPU ${gpu.index} booked by ${users(gpu)}, but idle`, duration(gpu.idle_s))),
    ...gpus.filter(([, gpu]) => gpu.outsider).map(([worker, gpu]) =>
      about(worker, `outsider/${gpu.index}`, badge("outsider", "odd"),
        `has an outside process on GPU ${gpu.index}, holding ${size(gpu.memory_outside)}`)),
  ];
}

/** A square that fills as the worker's GPUs, or else its CPUs, are booked. The list of workers says the same in words. */
function tile(worker) {
  const [{ total, free, booked }, noun] = worker.gpu.total ? [worker.gpu, "GPU"] : [worker.cpu, "CPU"];
  const ready = worker.state === "ready";
  const title = `${worker.hostname}: ${ready ? `${number(free)} of ${count(total, noun)} free` : worker.state}`;
  return h(`a.${worker.state}`, { key: worker.id, href: address("workers", worker.id), tabindex: -1, title },
    ready && h("span", { style: `height: ${total ? Math.round((100 * booked) / total) : 0}%` }));
}

function events({ events, now }) {
  const items = events.map(({ event, count }) => {
    const [word, tone, page] = EVENTS[event.kind] ?? [event.kind, "warn"];
    const text = page ? h("a.plain", { href: address(page, event.subject) }, event.text) : event.text;
    return item(`${event.time}/${event.kind}/${event.subject}`, badge(word, tone), [text, more(count)], ago(event.time, now));
  });
  return panel("Recent events", null, items.length ? list(items) : empty("Nothing has happened yet."));
}
