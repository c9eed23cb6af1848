// One job: what it booked and uses, what it is doing, its log and stack, and the buttons that cancel and rerun it.

import { ask, askPart } from "../api.js";
import { h } from "../dom.js";
import { count, date, duration, jobDuration, number, rough, sentence, size } from "../format.js";
import { Log, printed } from "../log.js";
import { address, bar, empty, facts, heading, jobName, jobsLink, link, panel, priority, state, throttle } from "../parts.js";

const READINGS = 5; // rates are taken over about this many seconds
const REFUSAL_MS = 30000;

const missingSecrets = new Map(); // by the id of a copy that was made in this tab

const isLive = (job) => job.state === "running" || job.state === "queued";

export function job(view) {
  const path = `jobs/${encodeURIComponent(view.id)}`;
  const log = new Log(`${path}/log`, view.draw);
  let readings = [];
  let gpus = [];
  let stack, confirming, refusal, served, phase, id;

  async function load() {
    const data = await ask(path);
    const { job, mine } = data;
    const running = job.state === "running";
    // A refusal, a confirmation or a stack trace is out of date once the job's state has changed.
    const latest = `${job.state} ${job.attempts} ${job.rerun_as}`;
    if (latest !== phase) [phase, stack, confirming, refusal] = [latest, stack?.activity && !isLive(job) ? stack : null, false, null];
    if (performance.now() > refusal?.until) refusal = null;
    const [{ activity, ip, now }, { worker }] = await Promise.all([
      mine && running && askPart(`${path}/activity`),
      running && job.gpus.length > 0 && askPart(`workers/${job.worker}`),
      mine && job.attempts > 0 && log.load(),
    ]);
    const earlier = readings.filter(({ attempt }) => attempt === job.attempts);
    readings = activity ? [...earlier, { ...activity, now, attempt: job.attempts }].slice(-READINGS) : [];
    served = activity?.serving_port > 0 && pageOf(ip, activity.serving_port);
    gpus = worker?.cards.filter((gpu) => job.gpus.includes(gpu.index)) ?? [];
    [id, page.title] = [job.id, job.name];
    return data;
  }

  async function showStack() {
    await attempt("its stack could not be read", async () => (stack = await ask(`${path}/activity`, { stack: 1 })));
  }

  async function attempt(ifRefused, action) {
    refusal = null;
    try {
      await action();
    } catch (error) {
      refusal = { text: `${ifRefused}: ${error.message}`, until: performance.now() + REFUSAL_MS };
    }
    view.draw();
    view.refresh();
  }

  // The button that asks becomes the one that keeps the job, so neither a second Enter nor a double click ends it.
  function toggle(event) {
    if (event.detail > 1) return;
    confirming = !confirming;
    view.draw();
  }

  function cancel(event) {
    if (event.detail > 1) return;
    confirming = false;
    attempt("it was not cancelled", () => ask(`${path}/cancel`, {}, "POST"));
  }

  const rerun = () =>
    attempt("it was not rerun", async () => {
      const copy = await ask(`${path}/rerun`, {}, "POST");
      if (copy.missing.length) missingSecrets.set(copy.id, copy.missing);
      location.hash = address("jobs", copy.id);
    });

  const download = () =>
    attempt("its log was not fetched", async () => {
      const { ticket } = await ask(`${path}/ticket`, {}, "POST");
      h("a", { href: `ui/jobs/${id}/log.txt?${new URLSearchParams({ ticket })}`, download: true }).click();
    });

  const actions = (job) =>
    h("div.actions", { key: "actions" },
      served && h("a.button", { key: "served", href: served, target: "_blank", rel: "noreferrer", title: served }, "Open its page"),
      job.state === "running" && job.kind === "actor" && h("button", { key: "stack", onclick: showStack }, stack ? "Refresh stack" : "Show stack"),
      confirming && h("button.danger.armed", { key: "cancel", onclick: cancel }, "Yes, end it now"),
      h(confirming ? "button" : "button.danger", { key: "ask", onclick: toggle }, confirming ? "Keep it" : "Cancel job"));

  const afterwards = (job) =>
    job.kind === "command" && !job.rerun_as && h("div.actions", { key: "afterwards" }, h("button", { onclick: rerun }, "Rerun"));

  function output({ job, mine, stderr: last }) {
    const stderr = !isLive(job) && last; // A live job's stderr is from an earlier attempt.
    if (!mine) return empty(`Only ${job.user} and the cluster's owner can read it.`);
    if (!job.attempts) return empty(isLive(job) ? "It has not started." : "It never started.");
    const error = log.error && empty(sentence(log.error));
    if (!log.isEmpty) return [error, log.render()];
    if (stderr || error) return [error, stderr && printed(stderr)];
    return empty(isLive(job) ? "It has written nothing yet." : "It wrote nothing, or its log is no longer kept.");
  }

  function render(data) {
    const { job, mine, command, place, now } = data;
    return [
      heading(job.name, state(job), priority(job), h("code.quiet", job.id), mine && (isLive(job) ? actions(job) : afterwards(job))),
      refusal && h("p.notice.bad", { key: "error", role: "alert" }, sentence(refusal.text)),
      missingSecrets.has(job.id) && h("p.notice.warn", { key: "missing", role: "alert" },
        `This rerun goes without ${missingSecrets.get(job.id).join(", ")}. Variables that look like secrets are not kept after a job's end. `,
        "Only its own user can give them again, by setting them for ", h("code", "xparl rerun"), "."),
      job.reason && h(`p.notice.${job.state}`, { key: "reason" }, sentence(`it ${job.reason}`), place && ` ${sentence(`it ${place}`)}`),
      readings.length > 0 && figures(job, readings, gpus),
      job.priority !== "normal" && gpus.filter((gpu) => gpu.throttle).map((gpu) =>
        panel(`Sharing GPU ${gpu.index}`, null, h("div.occupants", gpu.jobs.map(jobName)), throttle(gpu.throttle))),
      command && panel("Command", null, h("pre", command)),
      details(job, now),
      stack && panel("Python stack", `taken ${duration(now - stack.now)} ago`,
        stack.activity.stack
          ? threads(stack.activity.stack)
          : empty("It gave no stack: it is starting, or is stopped.")),
      panel("Log", mine && !log.isEmpty && [log.controls(), h("button.link", { key: "download", onclick: download }, "Download")], output(data)),
    ];
  }

  const page = { title: "Job", load, render, drawn: (main) => log.paint(main.querySelector(".log[painted]")) };
  return page;
}

/** A worker that has only a loopback address is on the monitor's machine, by whatever name that is reached. */
const pageOf = (ip, port) => `http://${ip.startsWith("127.") ? location.hostname : ip}:${port}/`;

/** Python lists the main thread last. It goes first here, and the frames that only carry the call are dimmed. */
function threads(stack) {
  const lines = stack.trim().split("\n\n").reverse().join("\n\n").split(/(?<=\n)/);
  const carries = /\/remote\/(job|job_protocol|calls|transport|protocol|system)\/|\/(threading|selectors)\.py|<frozen /;
  return h("pre.stack", { tabindex: 0 }, lines.map((line) => h(carries.test(line) ? "span.quiet" : "span", line)));
}

function figures(job, readings, gpus) {
  const [first, last] = [readings[0], readings.at(-1)];
  const rate = (field) => (last === first ? null : Math.max(last[field] - first[field], 0) / (last.now - first.now));
  const figure = (title, value, note, used, booked) =>
    panel(title, null, h("p.headline", h("strong", { title: value }, value)), h("p.quiet", note), booked > 0 && bar(used, booked, "used"));
  const [cpu, calls] = [rate("cpu_s"), rate("calls")];
  const measured = gpus.filter((gpu) => gpu.utilisation != null);
  const busy = measured.reduce((sum, gpu) => sum + gpu.utilisation, 0) / measured.length;
  const held = size(gpus.reduce((sum, gpu) => sum + (gpu.memory_used ?? 0), 0));
  return h("div.figures", { key: "figures" },
    job.kind === "actor" && figure("Current method", last.method || "none", last.method ? `running for ${last.method_s < 10 ? `${number(last.method_s)} s` : duration(last.method_s)}` : "between calls"),
    job.kind === "actor" && figure("Calls a second", calls == null ? "…" : rough(calls), `${count(last.calls, "call")} in all`),
    figure("CPUs in use", cpu == null ? "…" : number(cpu), `${number(job.n_cpu)} booked`, cpu, job.n_cpu),
    figure("Memory in use", size(last.memory), `${job.max_memory ? size(job.max_memory) : "none"} booked`, last.memory, job.max_memory),
    measured.length > 0 &&
      figure("Its GPUs' utilisation", `${Math.round(busy)}%`, `${number(job.n_gpu)} booked; ${held} in use`, busy, 100));
}

function details(job, now) {
  const booked = [
    job.n_cpu && count(job.n_cpu, "CPU"),
    job.n_gpu && count(job.n_gpu, "GPU"),
    job.gpu_memory && `${size(job.gpu_memory)} on the GPU`,
    job.max_memory && `${size(job.max_memory)} of memory`,
    ...Object.entries(job.resources).map(([name, amount]) => `${amount} of ${name}`),
  ];
  return panel("Details", null, facts(
    ["User", jobsLink({ user: job.user }, job.user)],
    ["Item", job.item],
    ["Worker", job.worker && link("workers", job.worker, job.hostname)],
    ["Client", job.client && link("clients", job.client, job.client)],
    [job.attempts ? "Booked" : "Asked for", booked.filter(Boolean).join(", ") || "nothing"],
    ["GPUs", job.gpus.map((index) => `GPU ${index}`).join(", ")],
    [{ queued: "Waiting for", running: "Running for" }[job.state] ?? "Lasted", jobDuration(job, now)],
    ["Time limit", job.time_limit && duration(job.time_limit)],
    ["Submitted", date(job.submitted_at)],
    ["Started", job.state !== "queued" && job.started_at && date(job.started_at)],
    ["Ended", job.ended_at && date(job.ended_at)],
    ["Process id", job.pid],
    ["Attempt", job.attempts > 1 && job.attempts],
    ["Preempted", job.preemptions && count(job.preemptions, "time")],
    ["Exit code", job.exit_code?.toString()],
    ["Signal", job.signal],
    ["Rerun of", job.rerun_of && link("jobs", job.rerun_of, job.rerun_of)],
    ["Rerun as", job.rerun_as && link("jobs", job.rerun_as, job.rerun_as)]));
}
