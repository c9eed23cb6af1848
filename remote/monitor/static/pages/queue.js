// Whose turn it is, what waits and why, and the commands that run or have just ended.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { count, jobDuration, number, rough, sentence } from "../format.js";
import { ago, badge, bar, empty, heading, jobName, jobsLink, link, panel, state, table } from "../parts.js";

export const queue = () => ({
  title: "Queue",
  load: () => ask("queue"),
  render: (data) => [
    heading("Queue"),
    h("div.columns", h("div", shares(data), waiting(data)), h("div", running(data), ended(data))),
  ],
});

function shares({ shares }) {
  const hours = (seconds) => (seconds < 360 ? `${rough(seconds)} CPU s` : `${rough(seconds / 3600)} CPU h`);
  const columns = [
    { title: "User", kind: ".name", cell: ({ user, next }) => [jobsLink({ user }, user), next && [" ", badge("next", "good")]] },
    { title: "Share", kind: ".share", cell: ({ share }) => h("div", h("span", `${Math.round(100 * share)}%`), bar(share, 1)) },
    { title: "Recent use", kind: ".figure.wide", cell: ({ usage }) => hours(usage) },
    { title: "Running", kind: ".figure", cell: ({ running }) => (running ? number(running) : "–") },
    { title: "Waiting", kind: ".figure", cell: ({ queued }) => (queued ? number(queued) : "–") },
  ];
  return panel("Shares", "of those that wait only for room, the least recent use goes next",
    shares.length ? table(columns, shares, ({ user }) => user) : empty("Nobody has used the cluster lately."));
}

function waiting({ waiting, queued, now }) {
  const items = waiting.flatMap(({ user, groups, more }) => [
    ...groups.map(({ first, count: alike }) =>
      h("li", { key: first.id },
        h("div",
          alike > 1 ? [link("jobs", first.id, first.name), " ", h("span.more", count(alike, "job"))] : jobName(first),
          h("span.quiet", ` · ${user}`),
          h("p.clamp", { title: first.reason }, sentence(first.reason))),
        h("span.when", jobDuration(first, now)))),
    more > 0 && h("li", { key: `more/${user}` }, h("div.quiet", `${count(more, groups.length ? "more job" : "job")} of ${user}`)),
  ]);
  return panel("Waiting", queued > 0 && jobsLink({ state: "queued" }, count(queued, "job")),
    queued ? h("ul.items", { key: "items" }, items) : empty("Nothing is waiting. Queue a command with ", h("code", "xparl submit -- COMMAND")));
}

const commands = (jobs, ...columns) =>
  table([{ title: "Name", kind: ".job", cell: jobName }, { title: "User", kind: ".name.wide", cell: (job) => job.user }, ...columns], jobs, (job) => job.id);

const running = ({ running, running_count, now }) =>
  panel("Running commands", running_count > 0 && jobsLink({ kind: "command", state: "running" }, count(running_count, "command")),
    running.length
      ? commands(running,
        { title: "Host", kind: ".name", cell: (job) => job.hostname },
        { title: "Time", kind: ".figure", cell: (job) => jobDuration(job, now) })
      : empty("No command is running."));

const ended = ({ ended, now }) =>
  panel("History", ended.length > 0 && jobsLink({ kind: "command", state: "ended" }, "All ended commands"),
    ended.length
      ? commands(ended,
        { title: "State", kind: ".state", cell: (job) => h("span", { title: sentence(`it ${job.reason}`) }, state(job)) },
        { title: "Time", kind: ".figure.wide", cell: (job) => (job.attempts ? jobDuration(job, now) : "–") },
        { title: "Ended", kind: ".figure", cell: (job) => ago(job.ended_at, now) })
      : empty("No command has ended lately."));
