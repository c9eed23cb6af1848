// An hour of one resource: an area for what is booked, a line for what is measured, and a dashed line for what there is.

import { h } from "./dom.js";
import { clock, rough } from "./format.js";

const WIDTH = 600;
const HEIGHT = 100;

/** `pointer` is { time, set(time) }. The charts share it, so that they all show the same moment. */
export function chart(history, resource, show, now, pointer) {
  const points = history.samples
    .filter((sample) => sample.time >= now - history.span_s)
    .map(({ time, [resource]: [total, booked, used] }) => ({ time, total, booked, used }));
  // The axis grows from five minutes to the hour, so that a young cluster's history is more than a sliver.
  const span = [300, 900, 1800].find((seconds) => now - points[0].time <= seconds) ?? history.span_s;
  const top = Math.max(...points.map((point) => Math.max(point.total, point.used))) || 1;
  const x = (time) => (WIDTH * (1 - (now - time) / span)).toFixed(1);
  const y = (value) => (HEIGHT - (HEIGHT - 2) * (value / top)).toFixed(1);
  const trace = (run, field) => run.map((point) => `${x(point.time)},${y(point[field])}`).join("L");
  const runs = unbroken(points, 3 * history.step_s);
  const line = (field) => runs.map((run) => `M${trace(run, field)}`).join("");
  const area = runs.map((run) => `M${x(run[0].time)},${HEIGHT}L${trace(run, "booked")}V${HEIGHT}Z`).join("");
  const near = (point) => Math.abs(point.time - pointer.time);
  const pointed = pointer.time && points.reduce((best, point) => (near(point) < near(best) ? point : best));
  const shown = pointed || points.at(-1);

  function onpointermove(event) {
    const box = event.currentTarget.getBoundingClientRect();
    pointer.set(now - span * (1 - (event.clientX - box.left) / box.width));
  }

  return [
    h("svg.chart", {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `The last ${span / 60} minutes; at most ${show(Math.max(...points.map((point) => point.booked)))} booked`,
      onpointermove,
      onpointerleave: () => pointer.set(null),
    },
      h("path.total", { d: line("total") }),
      h("path.area", { d: area }),
      h("path.booked", { d: line("booked") }),
      h("path.used", { d: line("used") }),
      pointed && h("line", { x1: x(pointed.time), x2: x(pointed.time), y1: 0, y2: HEIGHT })),
    h("div.legend",
      h("span.booked", `${show(shown.booked)} booked`),
      h("span.used", `${resource === "memory" ? show(shown.used) : rough(shown.used)} measured`),
      h("span.quiet", pointed ? `at ${clock(pointed.time)}` : `last ${span / 60} min`)),
  ];
}

/** Split where nothing was recorded, as while the master was down. */
function unbroken(points, longestStep) {
  const runs = [];
  points.forEach((point, index) => {
    if (!index || point.time - points[index - 1].time > longestStep) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}
