// The entry point. It finds the page that the address names, refreshes that page, and shows any error.
//
// A page is a function from a view, { id, query, setQuery, draw, refresh }, to { title, load(), render(data) }. It may
// also have drawn(main), which is called after each drawing.

import { RequestError, ask } from "./api.js";
import { h, update } from "./dom.js";
import { moment, sentence } from "./format.js";
import { currentKey, signOut } from "./key.js";
import { empty, heading } from "./parts.js";
import { client, clients } from "./pages/clients.js";
import { job } from "./pages/job.js";
import { jobs } from "./pages/jobs.js";
import { overview } from "./pages/overview.js";
import { queue } from "./pages/queue.js";
import { worker, workers } from "./pages/workers.js";

const SECTIONS = [
  { path: "", title: "Overview", all: overview },
  { path: "workers", title: "Workers", all: workers, one: worker },
  { path: "jobs", title: "Jobs", all: jobs, one: job },
  { path: "clients", title: "Clients", all: clients, one: client },
  { path: "queue", title: "Queue", all: queue },
];
const PERIOD_MS = 1000;
const LONGEST_PERIOD_MS = 4000;
const REST_FACTOR = 25; // a page that is costly to draw is drawn less often, since it may be open all day
const TROUBLES = {
  0: ["The monitor does not answer.", "It may be restarting, or the cluster or your tunnel may have been stopped."],
  401: ["You are signed out.", "Run ", "xparl monitor", " and open the address that it prints."],
  503: ["The master is down.", "Running jobs go on. Its owner brings it back with ", "xparl start", "."],
};

const [top, banner, main] = ["top", "banner", "page"].map((id) => document.getElementById(id));
let me, current, key;

function open() {
  if (key !== currentKey()) [key, me] = [currentKey(), null];
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [name, id] = path.split("/");
  const section = SECTIONS.find((section) => section.path === name);
  const shown = { section, data: null, error: null };
  const view = {
    id: id && new URLSearchParams(`id=${id}`).get("id"), // unlike decodeURIComponent, this takes any text
    query: Object.fromEntries(new URLSearchParams(query)),
    draw: () => draw(shown),
    refresh: () => refresh(shown),
    setQuery(changes) {
      view.query = Object.fromEntries(Object.entries({ ...view.query, ...changes }).filter(([, value]) => value));
      history.replaceState(null, "", `#/${path}?${new URLSearchParams(view.query)}`.replace(/\?$/, ""));
      view.draw();
      view.refresh();
    },
  };
  shown.page = ((id ? section?.one : section?.all) ?? nowhere)(view);
  const first = !current;
  current = shown;
  main.replaceChildren();
  if (!first) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  draw(shown);
  refresh(shown);
}

const nowhere = () => ({ title: "Not found", load: () => Promise.reject(new RequestError(404, "there is no such page")) });

/** One load at a time for a page; a request during one is served right after it. */
async function refresh(shown) {
  clearTimeout(shown.timer);
  shown.wanted = true;
  if (shown.loading) return;
  shown.loading = true;
  let drawMs = 0;
  try {
    while (shown.wanted && shown === current) {
      shown.wanted = false;
      await load(shown);
      const began = performance.now();
      draw(shown);
      drawMs = performance.now() - began;
    }
  } finally {
    shown.loading = false;
    const pause = Math.min(Math.max(PERIOD_MS, REST_FACTOR * drawMs), LONGEST_PERIOD_MS);
    if (shown === current && !document.hidden) shown.timer = setTimeout(refresh, pause, shown);
  }
}

async function load(shown) {
  if (key !== currentKey()) return open(); // another tab has signed in or out, and nothing of the last user may stay
  try {
    const [data, who] = await Promise.all([shown.page.load(), me ?? ask("whoami")]);
    if (shown === current) [shown.data, shown.error, me] = [data, null, who];
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    shown.error = error;
    if (error.status === 401 && shown === current) me = shown.data = null;
  }
}

function draw(shown) {
  if (shown !== current) return;
  const { page, data, error } = shown;
  const trouble = error && TROUBLES[error.status];
  document.title = [trouble && "⚠", page.title, "·", "xparl", me?.address].filter(Boolean).join(" ");
  update(top,
    h("a.brand", { href: "#/" }, h("img", { src: "static/icon.svg", alt: "" }), "xparl"),
    h("nav", { "aria-label": "Pages" }, SECTIONS.map((section) =>
      h("a", { href: `#/${section.path}`, "aria-current": section === shown.section && "page" }, section.title))),
    h("div.whoami", me && h("span.wide", `${me.user} @ ${me.address}`),
      error?.status !== 401 && [
        h("button.link", { key: "sign out", onclick: leave }, "Sign out"),
        h(trouble ? "span.pulse.bad" : "span.pulse", trouble ? "offline" : "live"),
      ]));
  update(banner, trouble && h("p",
    h("strong", trouble[0]), " ", trouble[1], trouble[2] && h("code", trouble[2]), trouble[3],
    data && ` This is how things stood at ${moment(data.now, Date.now() / 1000)}; the page recovers by itself.`));
  main.classList.toggle("stale", Boolean(trouble));
  if (error && !trouble) update(main, heading(page.title), empty(sentence(error.message)));
  else update(main, data && page.render(data));
  page.drawn?.(main);
}

function leave() {
  signOut();
  open();
}

addEventListener("hashchange", open);
addEventListener("storage", () => key === currentKey() || open());
addEventListener("visibilitychange", () => document.hidden || refresh(current));
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  if (/^[1-9]$/.test(event.key) && SECTIONS[event.key - 1]) location.hash = `#/${SECTIONS[event.key - 1].path}`;
  if (event.key === "/" && main.querySelector("input[type=search]")) {
    event.preventDefault();
    main.querySelector("input[type=search]").focus();
  }
});
open();
