// Every string from the run enters the page through here, as a text node.

const UNPRINTABLE = /(?![\n\t])[\p{Cc}\p{Cs}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu;
const SVG = "http://www.w3.org/2000/svg";
const shown = new WeakMap();

export const $ = (id) => document.getElementById(id);

/** Spells out the characters that would hide or reorder the text around them. */
export function plain(text) {
  return String(text).replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });
}

const nodes = (children) =>
  children
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : plain(child)));

/** As in element("p.quiet", "text", otherElement). Children that are false or missing are left out. */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".").filter(Boolean);
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ");
  made.append(...nodes(children));
  return made;
}

export function drawing(tag, attributes, ...children) {
  const made = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...nodes(children));
  return made;
}

export function styled(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, value);
  return node;
}

/** Whether `node` last showed something other than `data`. */
export function isStale(node, data) {
  const key = JSON.stringify(data);
  if (shown.get(node) === key) return false;
  shown.set(node, key);
  return true;
}

/** Makes these the children of `node`, touching only what differs: less is painted, and a selection stays. */
export function fill(node, ...children) {
  const wanted = nodes(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((child, index) => {
    const old = node.childNodes[index];
    if (!old) node.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old.hasChildNodes() && old.cloneNode().isEqualNode(child.cloneNode()))
      fill(old, ...child.childNodes);
    else old.replaceWith(child);
  });
  while (node.childNodes.length > wanted.length) node.lastChild.remove();
}

/** A click on it selects that rank; main.js listens. */
export function selecting(node, origin) {
  node.dataset.origin = origin;
  return node;
}
