// A terminal's colours and text attributes, as CSS. Only numbers from a log ever reach a style.

const FLAGS = { 1: "bold", 2: "dim", 3: "italic", 4: "underline", 7: "inverse", 9: "struck" };
const RESETS = { 22: ["bold", "dim"], 23: ["italic"], 24: ["underline"], 27: ["inverse"], 29: ["struck"], 39: ["fore"], 49: ["back"] };

const rgb = (...parts) => `rgb(${parts.map((part) => Math.min(part || 0, 255)).join(" ")})`;

/** The first sixteen come from the style sheet, so that they suit a light page and a dark one. */
function indexed(index = 0) {
  if (index < 16) return `var(--ansi-${index % 8 || index})`;
  if (index >= 232) return rgb(...Array(3).fill(8 + 10 * (index - 232)));
  return rgb(...[36, 6, 1].map((unit) => Math.floor((index - 16) / unit) % 6).map((level) => level && 55 + 40 * level));
}

/** The pen after a "select graphic rendition" code with these parameters. */
export function changed(pen, parameters) {
  let next = { ...pen };
  const codes = parameters.replace(/([34]8:2):\d*(:\d+:\d+:\d+)/g, "$1$2").replace(/\b4:(\d)/g, (_, kind) => (+kind ? 4 : 24)).split(/[;:]/).map(Number);
  while (codes.length) {
    const code = codes.shift();
    const side = [3, 9].includes(Math.floor(code / 10)) ? "fore" : "back";
    if (code === 0) next = {};
    else if (FLAGS[code]) next[FLAGS[code]] = true;
    else if (RESETS[code]) for (const name of RESETS[code]) delete next[name];
    else if (code === 38 || code === 48) next[side] = codes.shift() === 5 ? indexed(codes.shift()) : rgb(codes.shift(), codes.shift(), codes.shift());
    else if (code >= 30 && code <= 47) next[side] = indexed(code % 10);
    else if (code >= 90 && code <= 107 && code % 10 < 8) next[side] = indexed(8 + (code % 10));
  }
  return { ...next, css: cssOf(next) };
}

function cssOf({ fore, back, bold, dim, italic, underline, inverse, struck }) {
  if (inverse) [fore, back] = [back ?? "var(--sunk)", fore ?? "var(--text)"];
  else if (back?.startsWith("var")) back = `color-mix(in srgb, ${back} 30%, transparent)`; // these are as strong as text
  return [
    fore && `color: ${fore}`,
    back && `background: ${back}`,
    bold && "font-weight: 700",
    dim && "opacity: 0.7",
    italic && "font-style: italic",
    (underline || struck) && `text-decoration: ${underline ? "underline" : ""} ${struck ? "line-through" : ""}`,
  ].filter(Boolean).join("; ");
}
