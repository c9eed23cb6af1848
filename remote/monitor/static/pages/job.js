// One job: what it booked and uses, what it is doing, its log and stack, and the ways to end and to rerun it.

import { ask, askPart } from "../api.js";
import { h } from "../dom.js";
import { count, date, duration, jobDuration, number, rough, sentence, size } from "../format.js";
import { Log } from "../log.js";
import { address, badge, bar, empty, facts, heading, jobName, jobsLink, link, panel, priority, throttle } from "../parts.js";

const READINGS = 5; // rates are taken over about this many seconds

const isLive = (job) => job.state === "running" || job.state === "queued";

export function job(view) {
  const path = `jobs/${encodeURIComponent(view.id)}`;
  const log = new Log(`${path}/log`);
  let readings = [];
  let cards = [];
  let stack, confirming, refusal, served;

  async function load() {
    const data = await ask(path);
    const { job, mine } = data;
    const running = job.state === "running";
    const [{ activity, ip, now }, { worker }] = await Promise.all([
      mine && running && askPart(`${path}/activity`),
      running && job.gpus.length > 0 && askPart(`workers/${job.worker}`),
      mine && job.attempts > 0 && log.load(),
    ]);
    const earlier = readings.filter(({ attempt }) => attempt === job.attempts);
    readings = activity ? [...earlier, { ...activity, now, attempt: job.attempts }].slice(-READINGS) : [];
    served = activity?.serving_port > 0 && pageOf(ip, activity.serving_port);
    cards = worker?.cards.filter((card) => job.gpus.includes(card.index)) ?? [];
    page.title = job.name;
    return data;
  }

  async function showStack() {
    stack = await ask(`${path}/activity`, { stack: 1 }).catch((failure) => ({ error: failure.message }));
    view.draw();
  }

  // One button asks and then confirms, so that the keyboard's place stays on it. A double click is not two decisions.
  async function cancel(event) {
    if (event.detail > 1) return;
    confirming = !confirming;
    view.draw();
    if (confirming) return;
    refusal = await ask(`${path}/cancel`, {}, "POST").then(() => null, (failure) => `it was not cancelled: ${failure.message}`);
    view.refresh();
  }

  async function rerun() {
    try {
      location.hash = address("jobs", (await ask(`${path}/rerun`, {}, "POST")).id);
    } catch (failure) {
      refusal = `it was not rerun: ${failure.message}`;
      view.refresh();
    }
  }

  function keep() {
    confirming = false;
    view.draw();
  }

  const actions = (job) =>
    h("div.actions", { key: "actions" },
      served && h("a.button", { key: "served", href: served, target: "_blank", rel: "noreferrer", title: served }, "Open its page"),
      job.state === "running" && job.kind === "actor" && h("button", { key: "stack", onclick: showStack }, stack ? "Refresh stack" : "Show stack"),
      confirming && h("button", { key: "keep", onclick: keep }, "Keep it"),
      h(confirming ? "button.danger.armed" : "button.danger", { key: "cancel", onclick: cancel }, confirming ? "Yes, end it now" : "Cancel job"));

  const afterwards = (job) =>
    job.kind === "command" && !job.rerun_as && h("div.actions", { key: "afterwards" }, h("button", { onclick: rerun }, "Rerun"));

  function output({ job, mine, stderr }) {
    if (!mine) return empty(`Only ${job.user} and the cluster's owner can read it.`);
    if (!job.attempts) return empty(isLive(job) ? "It has not started." : "It never started.");
    const error = log.error && empty(sentence(log.error));
    if (!log.isEmpty) return [error, log.render()];
    if (stderr || error) return [error, stderr && h("pre", stderr)];
    return empty(isLive(job) ? "It has written nothing yet." : "It wrote nothing, or its log is no longer kept.");
  }

  function render(data) {
    const { job, mine, command, place, now } = data;
    return [
      heading(job.name, badge(job.state), priority(job), h("code.quiet", job.id), mine && (isLive(job) ? actions(job) : afterwards(job))),
      refusal && h("p.notice.bad", { key: "error", role: "alert" }, sentence(refusal)),
      job.reason && h(`p.notice.${job.state}`, { key: "reason" }, sentence(`it ${job.reason}`), place && ` ${sentence(`it ${place}`)}`),
      readings.length > 0 && figures(job, readings, cards),
      job.priority !== "normal" && cards.filter((card) => card.throttle).map((card) =>
        panel(`Sharing GPU ${card.index}`, null, h("div.tenants", card.jobs.map(jobName)), throttle(card.throttle))),
      command && panel("Command", null, h("pre", command)),
      details(job, now),
      stack && panel("Python stack", stack.now && `taken ${duration(now - stack.now)} ago`,
        stack.activity?.stack
          ? threads(stack.activity.stack)
          : empty(sentence(stack.error ?? "it gave no stack: it is starting, or is stopped"))),
      panel("Log", !log.isEmpty && !log.error && h("a", { href: `ui/${path}/log.txt`, download: true }, "Download"), output(data)),
    ];
  }

  const page = { title: "Job", load, render };
  return page;
}

/** A worker that has only a loopback address is on the monitor's machine, by whatever name that is reached. */
const pageOf = (ip, port) => `http://${ip.startsWith("127.") ? location.hostname : ip}:${port}/`;

/** Python lists the main thread last. It goes first here, and the frames that only carry the call are dimmed. */
function threads(stack) {
  const lines = stack.trim().split("\n\n").reverse().join("\n\n").split(/(?<=\n)/);
  const carries = /\/remote\/(job|wire)\/|\/(threading|selectors)\.py|<frozen /;
  return h("pre.stack", { tabindex: 0 }, lines.map((line) => h(carries.test(line) ? "span.quiet" : "span", line)));
}

function figures(job, readings, cards) {
  const [first, last] = [readings[0], readings.at(-1)];
  const rate = (field) => (last === first ? null : Math.max(last[field] - first[field], 0) / (last.now - first.now));
  const figure = (title, value, note, used, booked) =>
    panel(title, null, h("p.headline", h("strong", { title: value }, value)), h("p.quiet", note), booked > 0 && bar(used, booked, "used"));
  const [cpu, calls] = [rate("cpu_s"), rate("calls")];
  const measured = cards.filter((card) => card.utilisation != null);
  const busy = measured.reduce((sum, card) => sum + card.utilisation, 0) / measured.length;
  const held = size(cards.reduce((sum, card) => sum + (card.memory_used ?? 0), 0));
  return h("div.figures", { key: "figures" },
    job.kind === "actor" && figure("Current method", last.method || "none", last.method ? `running for ${last.method_s < 10 ? `${number(last.method_s)} s` : duration(last.method_s)}` : "between calls"),
    job.kind === "actor" && figure("Calls a second", calls == null ? "…" : rough(calls), `${count(last.calls, "call")} in all`),
    figure("CPUs in use", cpu == null ? "…" : number(cpu), `${number(job.n_cpu)} booked`, cpu, job.n_cpu),
    figure("Memory in use", size(last.memory), `${job.max_memory ? size(job.max_memory) : "none"} booked`, last.memory, job.max_memory),
    measured.length > 0 &&
      figure("Its cards' utilisation", `${Math.round(busy)}%`, `${number(job.n_gpu)} booked; ${held} in use`, busy, 100));
}

function details(job, now) {
  const booked = [
    job.n_cpu && count(job.n_cpu, "CPU"),
    job.n_gpu && count(job.n_gpu, "GPU"),
    job.gpu_memory && `${size(job.gpu_memory)} on the card`,
    job.max_memory && `${size(job.max_memory)} of memory`,
  ];
  return panel("Details", null, facts(
    ["User", jobsLink({ user: job.user }, job.user)],
    ["Item", job.item],
    ["Worker", job.worker && link("workers", job.worker, job.hostname)],
    ["Client", job.client && link("clients", job.client, job.client)],
    [job.attempts ? "Booked" : "Asked for", booked.filter(Boolean).join(", ") || "nothing"],
    ["Cards", job.gpus.map((index) => `GPU ${index}`).join(", ")],
    [{ queued: "Waiting for", running: "Running for" }[job.state] ?? "Lasted", jobDuration(job, now)],
    ["Time limit", job.time_limit && duration(job.time_limit)],
    ["Submitted", date(job.submitted_at)],
    ["Started", job.state !== "queued" && job.started_at && date(job.started_at)],
    ["Ended", job.ended_at && date(job.ended_at)],
    ["Process id", job.pid],
    ["Attempt", job.attempts > 1 && job.attempts],
    ["Gave way", job.preemptions && count(job.preemptions, "time")],
    ["Exit code", job.exit_code?.toString()],
    ["Signal", job.signal],
    ["Rerun as", job.rerun_as && link("jobs", job.rerun_as, job.rerun_as)]));
}
