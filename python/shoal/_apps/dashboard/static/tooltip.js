import { $, element, fill } from "./dom.js";

const MARGIN = 14;

/** Shows what `linesAt(event)` returns, beside the pointer, while that is over `node`. */
export function explain(node, linesAt) {
  const tip = $("tooltip");
  node.addEventListener("pointerleave", () => (tip.hidden = true));
  node.addEventListener("pointermove", (event) => {
    const lines = event.buttons ? null : linesAt(event);
    tip.hidden = !lines;
    if (!lines) return;
    fill(tip, ...lines.filter(Boolean).map((line) => element("div", line)));
    const beside = (at, size, limit) =>
      Math.max(0, at + size + 2 * MARGIN > limit ? at - size - MARGIN : at + MARGIN);
    tip.style.left = "0"; // so that it is measured at its full width
    tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
    tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth)}px`;
  });
}
