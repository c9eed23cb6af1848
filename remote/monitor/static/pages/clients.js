// The programs that are connected, and one program with its actors.

import { ask } from "../api.js";
import { h } from "../dom.js";
import { duration, number } from "../format.js";
import { badge, empty, facts, heading, link, panel, table } from "../parts.js";
import { jobList } from "./jobs.js";

const nameOf = (client) => client.script.split("/").at(-1) || client.id;

export function clients() {
  const columns = (now) => [
    { title: "Script", kind: ".name", cell: (client) => link("clients", client.id, nameOf(client)) },
    { title: "User", kind: ".name", cell: (client) => client.user },
    { title: "Host", kind: ".name.wide", cell: (client) => client.hostname || "–" },
    { title: "Actors", kind: ".figure", cell: (client) => number(client.actors) },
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
        ["Actors", client && number(client.actors)])),
      list.render(jobs),
    ],
  };
}
