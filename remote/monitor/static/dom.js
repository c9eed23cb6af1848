// Builds elements, and updates the page to match them. Text only ever becomes text nodes, never markup.

const SVG_TAGS = new Set(["svg", "path", "line"]);
const HANDLERS = ["onclick", "oninput", "onchange", "onpointermove", "onpointerleave"];

/** h("a.quiet", { href }, "text"). The attributes may be left out; false and null give nothing. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name === "key" || HANDLERS.includes(name)) node[name] = value;
    else if (name === "style") node.style.cssText = value; // the attribute is barred by the content security policy
    else node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child !== false && child != null && child !== "");

/** Change only what differs, so that focus, selection and scrolling outlast each update. */
export function update(parent, ...children) {
  const fresh = document.createDocumentFragment();
  fresh.append(...present(children));
  patchChildren(parent, fresh);
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  const wantedKeys = new Set(wanted.map((node) => node.key));
  const keyed = new Map();
  const plain = [];
  for (const old of [...parent.childNodes]) {
    if (old.key === undefined) plain.push(old);
    else if (wantedKeys.has(old.key)) keyed.set(old.key, old);
    else old.remove();
  }
  let next = 0;
  const nodes = wanted.map((node) => {
    const old = node.key === undefined ? plain[next++] : keyed.get(node.key);
    keyed.delete(node.key);
    if (old?.nodeName === node.nodeName) return patch(old, node);
    old?.remove();
    return node;
  });
  for (const old of [...plain.slice(next), ...keyed.values()]) old.remove();
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function patch(old, model) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== model.data) old.data = model.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!model.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) if (old[name] !== model[name]) old[name] = model[name];
  const value = model.value;
  if (!model.hasAttribute("painted")) patchChildren(old, model); // such an element is filled by whoever made it
  if (old.matches("input, select") && old !== document.activeElement && old.value !== value) old.value = value;
  return old;
}
