// The list of jobs. Workers' and clients' pages show it too, narrowed to their own.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { count, date, jobDuration, moment, number } from "../format.js";
import { choices, empty, heading, jobName, search, state, table } from "../parts.js";

const STATES = ["running", "queued", "ended", "failed", "cancelled", "succeeded"];

export function jobs(view) {
  const list = jobList(view, {});
  return { title: "Jobs", load: list.load, render: (data) => [heading("Jobs"), list.render(data)] };
}

export function jobList(view, only) {
  /** `first` is the order that the first press gives; with a minus, the largest come first. */
  function sortable(title, first, kind, cell) {
    const name = first.replace("-", "");
    const sort = view.query.sort ?? "state";
    const sorted = sort === name ? "ascending" : sort === `-${name}` ? "descending" : null;
    const next = { ascending: `-${name}`, descending: name }[sorted] ?? first;
    return { title: h("button", { onclick: () => view.setQuery({ sort: next, page: "" }) }, title), sorted, kind, cell };
  }

  const columns = (now) => [
    sortable("Name", "name", ".job", (job) => [
      jobName(job),
      h("span.narrow.quiet", [moment(job.submitted_at, now), job.reason || job.hostname].filter(Boolean).join(" · ")),
    ]),
    { title: "Id", kind: ".wide", cell: (job) => h("code.quiet", job.id) },
    sortable("State", "state", ".state", state),
    sortable("User", "user", ".name", (job) => job.user),
    sortable("Host", "host", ".name.wide", (job) => job.hostname ?? "–"),
    sortable("CPUs", "-cpu", ".figure.wide", (job) => (job.n_cpu ? number(job.n_cpu) : "–")),
    sortable("GPUs", "-gpu", ".figure.wide", (job) => (job.n_gpu ? number(job.n_gpu) : "–")),
    sortable("Submitted", "-submitted", ".figure.wide", (job) => h("time", { title: date(job.submitted_at) }, moment(job.submitted_at, now))),
    sortable("Time", "-time", ".figure", (job) => jobDuration(job, now)),
    { title: "Reason", kind: ".reason.wide", cell: (job) => h("span.clamp", { title: job.reason }, job.reason) },
  ];

  function menu(field, names) {
    const chosen = view.query[field] ?? "";
    const onchange = (event) => view.setQuery({ [field]: event.target.value, page: "" });
    return h("select", { key: field, "aria-label": `Filter by ${field}`, onchange },
      [...new Set(["", ...names, chosen])].map((name) =>
        h("option", { key: name, value: name, selected: name === chosen }, name || `All ${field}s`)));
  }

  function pager({ page, pages, found, unlisted_queued, unlisted_ended }) {
    const unlisted = [
      unlisted_queued > 0 && `${number(unlisted_queued)} further back in the queue`,
      unlisted_ended > 0 && `${number(unlisted_ended)} that ended earlier`,
    ].filter(Boolean).join(" and ");
    // Not `disabled`, which would drop the keyboard's place on reaching the last page.
    const turn = (label, to) => {
      const possible = to >= 1 && to <= pages;
      const onclick = () => possible && view.setQuery({ page: String(to) });
      return h("button", { "aria-disabled": String(!possible), onclick }, label);
    };
    return h("footer.pager", { key: "pager" },
      h("span.quiet", count(found, "job"), unlisted && `; ${unlisted} are not listed`),
      pages > 1 && [turn("Previous", page - 1), h("span", `Page ${page} of ${number(pages)}`), turn("Next", page + 1)]);
  }

  function render(data) {
    const all = Object.values(data.counts).reduce((sum, value) => sum + value, 0);
    const counts = { ...data.counts, ended: all - (data.counts.running ?? 0) - (data.counts.queued ?? 0) };
    const states = [...new Set([...STATES, ...Object.keys(counts)])];
    const filtered = view.query.q || view.query.state || view.query.user || view.query.kind;
    return [
      h("div.tools", { key: "tools" }, search(view, "Search jobs"), !only.client && [menu("user", data.users), menu("kind", ["actor", "command"])],
        choices(view, "state", [["", "All", number(all)], ...states.map((name) => [name, name, number(counts[name] ?? 0)])])),
      h("section.panel", { key: "jobs", "aria-label": "Jobs" },
        data.found
          ? [table(columns(data.now), data.jobs, (job) => job.id), pager(data)]
          : empty(filtered ? "No job matches." : "No job has run here yet.")),
    ];
  }

  return { load: () => ask("jobs", { ...view.query, ...only }), render };
}
