// Draws the timeline's canvas. page.css has the same three sizes.

import { colourOf } from "./colours.js";
import { plain } from "./dom.js";
import { duration, moment, title } from "./format.js";

export const GUTTER = 140;
export const AXIS = 32;
export const ROW = 26;
export const MARGIN = 10;
const PADDING = 2;
const LINES_APART = 24; // pixels between steps, below which their lines would hide the bars
const INKS = new Map(Object.entries({ span: "--text", wait: "--quiet", gap: "--quiet", send: "--panel" }));
const CLOCK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];

export const laneHeight = (lanes) => (ROW - 2 * PADDING) / lanes.length;
export const laneAt = (lanes, y) =>
  lanes[Math.max(0, Math.floor((y - PADDING) / laneHeight(lanes)))] ?? lanes.at(-1);

/** Each of `rows` has its `top`, and its `lanes` and `deaths` once they are fetched. */
export function paint(canvas, { width, height, since, until, rows, steps }) {
  const [across, down] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== across || canvas.height !== down) {
    Object.assign(canvas, { width: across, height: down });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  }
  const painter = new Painter(canvas.getContext("2d", { alpha: false }), width, since, until);
  painter.box("--panel", 0, 0, width, height);
  rows.forEach((row) => painter.backdrop(row));
  const ticks = ticksOf(since, until, (width - GUTTER) / 110);
  for (const [time] of ticks) painter.box("--line", Math.round(painter.x(time)), AXIS, 1, height);
  rows.forEach((row) => painter.row(row));
  painter.axis(ticks);
  painter.steps(steps, height);
}

function ticksOf(since, until, most) {
  const least = (until - since) / most;
  const decade = 10 ** Math.floor(Math.log10(least));
  const steps = least < 1 ? [1, 2, 5, 10].map((factor) => factor * decade) : CLOCK_STEPS;
  const step = steps.find((size) => size >= least) ?? Math.ceil(least / 86400) * 86400;
  const ticks = [];
  for (let index = Math.ceil(since / step); index * step <= until; index++) {
    ticks.push([index * step, moment(index * step, step)]);
  }
  return ticks;
}

class Painter {
  #colours = new Map();
  #theme = getComputedStyle(document.documentElement);

  constructor(pen, width, since, until) {
    Object.assign(this, { pen, width, since, until });
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.font = `10px ${this.#theme.getPropertyValue("--sans")}`;
    pen.textBaseline = "middle";
  }

  x(time) {
    const share = Math.min(1, Math.max(0, (time - this.since) / (this.until - this.since)));
    return GUTTER + share * (this.width - GUTTER - MARGIN);
  }

  use(colour, opacity = 1) {
    if (!this.#colours.has(colour)) this.#colours.set(colour, this.#theme.getPropertyValue(colour));
    this.pen.fillStyle = this.#colours.get(colour);
    this.pen.globalAlpha = opacity;
  }

  box(colour, x, y, width, height, opacity = 1) {
    this.use(colour, opacity);
    this.pen.fillRect(x, y, width, height);
  }

  /** The first of `choices` that fits. */
  words(colour, choices, x, y, room) {
    const text = choices.map(plain).find((choice) => this.pen.measureText(choice).width <= room);
    this.use(colour);
    if (text) this.pen.fillText(text, x, y + 0.5);
  }

  axis(ticks) {
    this.box("--panel", 0, 0, this.width, AXIS);
    this.box("--line", 0, AXIS - 1, this.width, 1);
    for (const [time, text] of ticks) {
      const x = Math.round(this.x(time));
      this.box("--queued", x, 4, 1, 9);
      this.words("--quiet", [text], x + 3, 9, this.width - x - 3);
    }
  }

  /** Each number is left of its mark, over the work that led to it. */
  steps(steps, height) {
    const isSparse = steps.length * LINES_APART < this.width - GUTTER;
    let free = GUTTER - 30;
    for (const [time, step, isAgain] of steps) {
      if (time < this.since || time > this.until) continue;
      const [x, colour] = [Math.round(this.x(time)), isAgain ? "--warning" : "--accent"];
      const text = isAgain ? `${step} again` : isSparse ? `step ${step}` : `${step}`;
      const room = x - free - (isSparse || isAgain ? 8 : 40);
      const fitting = [text, `${step}`].find((one) => this.pen.measureText(one).width < room);
      const tall = fitting || isAgain ? 13 : 4;
      this.box(colour, x - 1, AXIS - tall, 2, tall);
      if (isSparse || isAgain) this.box(colour, x - 0.5, AXIS, 1, height, 0.55);
      if (fitting) this.words(colour, [fitting], x - this.pen.measureText(fitting).width - 4, AXIS - 9, room);
      if (fitting || isAgain) free = x;
    }
  }

  backdrop({ top, mark, isChosen, isFirst }) {
    if (mark || isChosen) this.box(mark ? `--${mark.level}-wash` : "--chosen", 0, top, this.width, ROW);
    if (isFirst) this.box("--line", 0, top, this.width, 1);
  }

  row({ top, mark, lanes = [], deaths = [] }) {
    const height = laneHeight(lanes);
    const each = (draw) =>
      lanes.forEach((lane, index) => {
        for (const bar of lane)
          draw(bar, top + PADDING + index * height, height - (lanes.length > 1 ? 0.5 : 0));
      });
    each(({ start, queued = 0 }, y, tall) => {
      const width = this.x(start) - this.x(start - queued);
      if (width >= 1) this.box("--queued", this.x(start) - width, y + tall / 2 - 0.5, width, 1);
    });
    each((bar, y, tall) => this.bar(bar, y, tall, mark));
    for (const [died, revived] of deaths) {
      if (died > this.until || revived < this.since) continue;
      const [left, right] = [this.x(died), this.x(revived)];
      this.box("--fault", left - 1, top + 1, 2, ROW - 2);
      this.box("--fault", left, top + PADDING, right - left, ROW - 2 * PADDING, 0.14);
      this.words(
        "--fault",
        [`✕ died at ${moment(died, 0.1)}`, "✕"],
        left + 5,
        top + ROW / 2,
        right - left - 5,
      );
    }
  }

  bar(bar, y, height, mark) {
    const { start, end, kind, outcome, count, unpacking, packing } = bar;
    if (end < this.since || start > this.until) return;
    const [left, right] = [this.x(start), this.x(end)];
    const width = Math.max(1, right - left - (right - left > 4 ? 1 : 0));
    const isStuck = ["open", "cut off"].includes(outcome) && ["hang", "stall"].includes(mark?.kind);
    const alarm = outcome === "raised" ? "--fault" : isStuck && kind !== "span" && `--${mark.level}`;
    const fullness = count ? Math.min(1, 0.4 + bar.seconds / (end - start || 1)) : 1;
    this.box(alarm || colourOf(bar), left, y, width, height, kind === "span" ? 0.45 : fullness);
    if (unpacking) this.box("--moving", left, y, this.x(start + unpacking) - left, height);
    if (packing) this.box("--moving", this.x(end - packing), y, right - this.x(end - packing), height);
    if (bar.raised) this.box("--fault", left, y, width, 2);
    if (width < 24 || height < 10) return;

    const name = `${outcome === "raised" ? "✕ " : ""}${title(bar)}`;
    const more = count ? `× ${count}${bar.is_mixed ? ", with others" : ""}` : duration(end - start);
    const from = this.x(start + (unpacking ?? 0)) + 4;
    const choices = [`${name}  ${more}${outcome === "open" ? " so far" : ""}`, name, bar.name];
    const colour = alarm ? "--panel" : (INKS.get(kind) ?? "--on-bar");
    this.words(colour, choices, from, y + height / 2, this.x(end - (packing ?? 0)) - from - 2);
  }
}
