// The programs that are connected, and one program with its functions and actors.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { duration, fineDuration, heldValues, number, shortened, size } from "../format.js";
import { badge, empty, facts, heading, link, panel, table } from "../parts.js";
import { jobList } from "./jobs.js";

const nameOf = (client) => client.script.split("/").at(-1) || client.id;
const calls = (client, state) => (client.functions.length ? number(client.functions.reduce((sum, one) => sum + one[state], 0)) : "–");
const time = (seconds) => (seconds == null ? "–" : fineDuration(seconds));

const FUNCTION_COLUMNS = [
  { title: "Function", kind: ".name", cell: ({ name }) => h("span", { title: name }, shortened(name, 60)) },
  { title: "Waiting", kind: ".figure", cell: ({ waiting }) => number(waiting) },
  { title: "Running", kind: ".figure", cell: ({ running }) => number(running) },
  { title: "Done", kind: ".figure", cell: ({ done }) => number(done) },
  { title: "Failed", kind: ".figure", cell: ({ failed }) => (failed ? badge(number(failed), "bad") : "0") },
  { title: "Cancelled", kind: ".figure.wide", cell: ({ cancelled }) => number(cancelled) },
  { title: "Mean time", kind: ".figure", cell: ({ mean_s }) => time(mean_s) },
  { title: "Longest", kind: ".figure.wide", cell: ({ longest_s }) => time(longest_s) },
  { title: "Total time", kind: ".figure.wide", cell: ({ total_s }) => time(total_s || null) },
];

export function clients() {
  const columns = (now) => [
    { title: "Script", kind: ".name", cell: (client) => link("clients", client.id, nameOf(client)) },
    { title: "User", kind: ".name", cell: (client) => client.user },
    { title: "Host", kind: ".name.wide", cell: (client) => client.hostname || "–" },
    { title: "Actors", kind: ".figure", cell: (client) => number(client.actors) },
    { title: "Calls waiting", kind: ".figure.wide", cell: (client) => calls(client, "waiting") },
    { title: "Calls running", kind: ".figure.wide", cell: (client) => calls(client, "running") },
    { title: "Values", kind: ".figure.wide", cell: ({ values }) => (values.count ? h("span", { title: heldValues(values) }, size(values.memory)) : "–") },
    { title: "Age", kind: ".figure", cell: (client) => duration(now - client.connected_at) },
    { title: "Path", kind: ".reason.wide", cell: (client) => h("span", { title: client.script }, client.script) },
  ];
  return {
    title: "Clients",
    load: () => ask("clients"),
    render: ({ clients, address, now }) => [
      heading("Clients"),
      h("section.panel", clients.length
        ? table(columns(now), clients.toSorted((a, b) => b.connected_at - a.connected_at), (client) => client.id)
        : empty("No program is connected. One joins with ", h("code", `remote.connect("${address}")`))),
    ],
  };
}

export function client(view) {
  const list = jobList(view, { client: view.id });
  let last; // the master forgets a client when it leaves
  return {
    title: "Client",
    async load() {
      const [{ clients, now }, jobs] = await Promise.all([ask("clients"), list.load()]);
      const client = clients.find(({ id }) => id === view.id);
      last = client ?? last;
      return { client, jobs, now };
    },
    render: ({ client, jobs, now }) => [
      heading(last ? nameOf(last) : "Client", client ? badge("connected", "good") : badge("not connected"), h("code.quiet", view.id)),
      last && panel("Details", null, facts(
        ["User", last.user],
        ["Host", last.hostname],
        ["Process id", last.pid],
        ["Script", last.script],
        ["Age", client && duration(now - client.connected_at)],
        ["Actors", client && number(client.actors)],
        ["Values", client && heldValues(client.values)])),
      client?.functions.length > 0 && panel("Functions", null, table(FUNCTION_COLUMNS, client.functions, ({ name }) => name)),
      list.render(jobs),
    ],
  };
}
