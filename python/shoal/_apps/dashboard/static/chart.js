// One chart of figures by step.

import { drawing, element, fill, plain, styled } from "./dom.js";
import { figure, integer } from "./format.js";
import { explain } from "./tooltip.js";

const HEIGHT = 128;
const [LEFT, RIGHT, TOP, BOTTOM] = [44, 10, 8, 18];
const MOST_DOTS = 30;
const DRAG_PIXELS = 4;
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const precise = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 8 });

export class Chart {
  node = element("figure.plot");
  #caption = element("figcaption");
  #legend = element("div.legend");
  #lines = drawing("g", {});
  #cursor = drawing("rect", { class: "cursor", y: TOP, height: HEIGHT - TOP - BOTTOM });
  #svg = drawing("svg", { height: HEIGHT, role: "img" }, this.#lines, this.#cursor);
  #picture;

  constructor({ onZoom, onStep }) {
    const svg = this.#svg;
    this.node.append(this.#caption, svg, this.#legend);
    let pressedAt = null;
    const across = ({ clientX }) => clientX - svg.getBoundingClientRect().left;
    explain(svg, (event) => this.#linesAt(this.#nearest(across(event))));
    svg.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      pressedAt = across(event);
      svg.setPointerCapture(event.pointerId);
    });
    svg.addEventListener("pointermove", (event) => {
      const at = pressedAt === null ? this.#x(this.#nearest(across(event)) ?? 0) : across(event);
      this.#cursor.setAttribute("x", Math.min(at, pressedAt ?? at));
      this.#cursor.setAttribute("width", Math.max(1, Math.abs(at - (pressedAt ?? at))));
    });
    svg.addEventListener("pointerup", (event) => {
      if (pressedAt === null) return;
      const [from, to] = [pressedAt, across(event)].sort((a, b) => a - b);
      const [first, last] = [Math.floor(this.#step(from)), Math.ceil(this.#step(to))];
      this.#cursor.setAttribute("width", 0);
      if (to - from > DRAG_PIXELS) onZoom(first, last);
      else onStep(this.#nearest(to) ?? first);
    });
    svg.addEventListener("lostpointercapture", () => (pressedAt = null));
  }

  draw(picture) {
    const { title, steps, rollbacks, smoothing, width } = (this.#picture = picture);
    const withoutBand = (line) => ({ ...line, points: line.points.map((point) => point.slice(0, 2)) });
    const lines = smoothing ? picture.lines.map(withoutBand) : picture.lines;
    const [low, high] = rangeOf(lines);
    const floor = HEIGHT - BOTTOM;
    const y = (value) => floor - ((value - low) / (high - low)) * (floor - TOP);
    const x = (step) => this.#x(step);
    const path = (points) =>
      points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" ");

    const axes = [
      ...ticksOf(low, high, 5, 0).flatMap(([value, text]) => [
        drawing("line", { x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
        drawing("text", { class: "value", x: LEFT - 5, y: y(value) + 3 }, text),
      ]),
      ...ticksOf(...steps, (width - LEFT) / 50, 1).map(([step, text]) =>
        drawing("text", { x: x(step), y: HEIGHT - 4 }, text),
      ),
      ...rollbacks
        .filter((step) => steps[0] <= step && step <= steps[1])
        .map((step) => drawing("line", { class: "rollback", x1: x(step), x2: x(step), y1: TOP, y2: floor })),
    ];
    const curves = lines.map(({ points, not_finite: gaps, colour, isLimit }) => {
      const edge = (column) => points.map((point) => [point[0], point[column] ?? point[1]]);
      const isSmooth = smoothing > 0 && points.length > MOST_DOTS / 3;
      const main = isSmooth ? smoothed(points, smoothing, steps[1] - steps[0]) : points;
      const dots = isLimit ? [] : points.length <= MOST_DOTS && !isSmooth ? main : main.slice(-1);
      const group = drawing(
        "g",
        {},
        points[0]?.length > 2 && drawing("polygon", { points: path([...edge(2), ...edge(3).reverse()]) }),
        isSmooth && drawing("polyline", { class: "raw", points: path(points) }),
        drawing("polyline", { class: isLimit ? "curve limit" : "curve", points: path(main) }),
        ...dots.map(([step, value]) => drawing("circle", { cx: x(step), cy: y(value), r: 2 })),
        ...gaps.map((step) => drawing("text", { class: "not-finite", x: x(step), y: TOP + 3 }, "✕")),
      );
      return styled(group, { color: colour });
    });
    this.#lines.replaceChildren(...axes, ...curves.reverse());

    const latest = ({ latest: value, points, not_finite: gaps }) =>
      value !== null ? figure(value) : points.length || gaps.length ? "not finite" : "";
    this.#svg.ariaLabel = plain(`${title} by step`);
    fill(this.#caption, element("h3", title), lines.length === 1 && element("span", latest(lines[0])));
    const entries = lines.map((line) =>
      element("span", keyOf(line), element("span.clip", line.label), element("b", latest(line))),
    );
    fill(this.#legend, ...(lines.length > 1 ? entries : []));
  }

  #x(step) {
    const { steps, width } = this.#picture;
    const share = steps[1] > steps[0] ? (step - steps[0]) / (steps[1] - steps[0]) : 0.5;
    return LEFT + share * (width - LEFT - RIGHT);
  }

  #step(x) {
    const { steps, width } = this.#picture;
    return steps[0] + Math.max(0, Math.min(1, (x - LEFT) / (width - LEFT - RIGHT))) * (steps[1] - steps[0]);
  }

  #nearest(x) {
    const steps = this.#picture.lines.flatMap((line) => [...line.not_finite, ...line.points.map(stepOf)]);
    return closest(steps, this.#step(x), Number);
  }

  #linesAt(step) {
    if (step === undefined) return null;
    const { lines, rollbacks } = this.#picture;
    const rows = lines.map((line) => {
      if (line.not_finite.includes(step)) return element("span", keyOf(line), `${line.label}: not finite`);
      const point = closest(line.points, step, stepOf);
      if (!point) return null;
      const [at, value, least, most] = point;
      const range = least < most ? ` (mean of ${figure(least)} to ${figure(most)})` : "";
      const where = at === step ? "" : ` at step ${integer(at)}`;
      const aside = element("span.quiet", range, where);
      return element("span", keyOf(line), `${line.label}: ${figure(value)}`, aside);
    });
    const note = rollbacks.includes(step) && "The run went back, and made it again.";
    return [`Step ${integer(step)}`, ...rows, note];
  }
}

const stepOf = ([step]) => step;
const keyOf = ({ colour }) => styled(element("i.key"), { background: colour });

function closest(items, target, numberOf) {
  const away = (item) => Math.abs(numberOf(item) - target);
  return items.reduce((best, item) => (away(item) < away(best) ? item : best), items[0]);
}

/** From zero if that is near, and never empty. */
function rangeOf(lines) {
  const values = lines.flatMap(({ points }) => points.flatMap((point) => point.slice(1)));
  if (!values.length) return [0, 1];
  const [least, most] = [Math.min(...values), Math.max(...values)];
  if (least === most) return least ? [Math.min(0, 2 * least), Math.max(0, 2 * least)] : [0, 1];
  const margin = 0.06 * (most - least);
  return [least >= 0 && least < most / 3 ? 0 : least - margin, most + margin];
}

/** Round numbers, at least `finest` apart, each with its text. */
function ticksOf(low, high, most, finest) {
  const least = Math.max(finest, (high - low) / Math.max(1, most));
  const decade = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map((factor) => factor * decade).find((size) => size >= least);
  const first = Math.ceil(low / step);
  const length = Math.min(most + 2, Math.floor(high / step) - first + 1);
  const largest = Math.max(-low, high);
  const isCompact = largest >= 1e3 && largest < 1e15;
  const text = largest >= 100 * step ? precise.format : isCompact ? compact.format : figure;
  return Array.from({ length }, (_, index) => (first + index) * step || 0).map((at) => [at, text(at)]);
}

/** A moving mean. It forgets by steps, so sparse curves don't lag. */
function smoothed(points, smoothing, span) {
  let [sum, weight, before] = [0, 0, 0];
  return points.map(([step, value]) => {
    const keep = smoothing ** ((step - before) / Math.max(1, span / 200));
    [sum, weight, before] = [keep * sum + value, keep * weight + 1, step];
    return [step, sum / weight];
  });
}
