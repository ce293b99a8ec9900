// Which ranks and which stretch of time are in view. Only those are fetched and drawn.

import { Bars } from "./bars.js";
import { $, element, fill, isStale, selecting } from "./dom.js";
import { count, duration, integer, label, moment, title } from "./format.js";
import { listen } from "./gestures.js";
import { AXIS, GUTTER, MARGIN, ROW, laneAt, paint } from "./paint.js";
import { explain } from "./tooltip.js";

const LIVE_SECONDS = 60;
const SHORTEST_SECONDS = 2e-5;
const MOST_PINNED = 6;
const MOST_FETCHED = 128;
const OUTCOMES = {
  open: "still running",
  paused: "one turn of a stream",
  "cut off": "cut off by its process's end",
};

export class Timeline {
  bars = new Bars();
  #canvas = document.querySelector("canvas");
  #scroller = $("scroller");
  #rows = [];
  #age = 1e-3;
  #edge; // the moment up to which the bars were fetched
  #chosen;
  #view; // `until` is missing while it follows the live edge, and `length` for the whole run
  #onMove;
  #onSelect;

  constructor({ onMove, onSelect }) {
    [this.#onMove, this.#onSelect] = [onMove, onSelect];
    listen(this.#canvas, this);
    explain(this.#canvas, (event) => this.#linesAt(event));
    $("whole").addEventListener("click", () => this.#move({}));
    $("follow").addEventListener("click", () => this.#move({ length: LIVE_SECONDS }));
    this.#scroller.addEventListener("scroll", () => this.#move(this.#view));
    new ResizeObserver(() => this.#view && this.#move(this.#view)).observe(this.#scroller);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", ({ matches }) => {
      isStale(this.#canvas, matches);
      this.draw();
    });
  }

  get pixels() {
    return Math.max(1, this.#scroller.clientWidth - GUTTER - MARGIN);
  }

  /** What to ask the server for. */
  query() {
    const view = { pixels: this.pixels, ...this.#view };
    const rows = this.bars.lacking(
      this.#inView().map(({ origin }) => origin),
      view,
    );
    return rows.length ? { rows: rows.join(), ...view } : {};
  }

  setRun({ meshes, age, is_final: isFinal, methods }, marks) {
    this.#age = Math.max(age, 1e-3);
    this.#view ??= isFinal ? {} : { length: LIVE_SECONDS };
    const [driver, ...workers] = meshes.flatMap(({ name, ranks }) =>
      ranks.map(({ origin, rank }) => ({
        origin,
        name: label(name, rank),
        mark: marks.get(origin),
        isFirst: !rank,
      })),
    );
    // If some rows are out of sight, the suspects are repeated at the top.
    const fitting = Math.floor((parseFloat(getComputedStyle(this.#scroller).maxHeight) - AXIS) / ROW) - 1;
    const suspects = workers.slice(fitting).some(({ mark }) => mark)
      ? [...marks.keys()].slice(0, MOST_PINNED)
      : [];
    const pinned = suspects.flatMap((origin) => workers.filter((row) => row.origin === origin));
    this.#rows = [...pinned, driver, ...workers];
    $("rows").style.height = `${AXIS + this.#rows.length * ROW}px`;
    $("no-bars").hidden = methods.length > 0;
  }

  setBars(answer) {
    this.bars.take(answer);
    this.#edge = this.#age;
  }

  choose(origin, reveals) {
    this.#chosen = origin;
    const top = this.#rows.findIndex((row) => row.origin === origin) * ROW;
    const { scrollTop, clientHeight } = this.#scroller;
    const isHidden = top < scrollTop || top + ROW + AXIS > scrollTop + clientHeight;
    if (reveals && isHidden) this.#scroller.scrollTop = top - clientHeight / 2;
  }

  draw() {
    if (!this.#view || !this.#scroller.clientWidth) return;
    const { clientWidth: width, clientHeight: height, scrollTop } = this.#scroller;
    const { since, until } = this.#window;
    const rows = this.#inView().map((row, index) => ({
      ...row,
      ...this.bars.of(row.origin),
      top: AXIS + index * ROW - (scrollTop % ROW),
      isChosen: row.origin === this.#chosen,
    }));
    const { steps } = this.bars;
    const tall = Math.min(height, AXIS + this.#rows.length * ROW);
    const picture = { width, height: tall, since, until, rows, steps };
    $("step-key").hidden = !steps.length;
    if (isStale(this.#canvas, [picture, devicePixelRatio])) paint(this.#canvas, picture);
    fill($("labels"), ...rows.map(labelOf));
    $("labels").firstChild.style.marginTop = `${-(scrollTop % ROW)}px`;
    const step = (until - since) / 10;
    fill($("window"), `${moment(since, step)} to ${moment(until, step)}`);
    $("whole").ariaPressed = !this.#view.length;
    $("follow").ariaPressed = !this.#view.until && this.#view.length === LIVE_SECONDS;
  }

  /** Where the pointer is, from 0 at the left edge to 1 at the right. */
  shareAt({ offsetX }) {
    return (offsetX - GUTTER) / this.pixels;
  }

  pan(share) {
    const { since, until } = this.#window;
    this.#show(since + share * (until - since), until - since);
  }

  zoom(factor, about = 0.5) {
    const { since, until } = this.#window;
    const length = Math.max(SHORTEST_SECONDS, (until - since) * factor);
    this.#show(since + about * (until - since - length), length);
  }

  zoomTo(event) {
    const { bar } = this.#at(event);
    if (!bar) return this.zoom(0.5, this.shareAt(event));
    const length = Math.max(SHORTEST_SECONDS, 1.2 * (bar.end - bar.start));
    this.#show((bar.start + bar.end - length) / 2, length);
  }

  selectAt(event) {
    const { row } = this.#at(event);
    if (row) this.#onSelect(row.origin);
  }

  get #window() {
    const until = this.#view.until ?? this.#edge ?? this.#age;
    return { since: Math.max(0, until - (this.#view.length ?? until)), until };
  }

  #show(since, length) {
    this.#move(
      length >= this.#age ? {} : { length, until: Math.min(this.#age, Math.max(0, since) + length) },
    );
  }

  #move(view) {
    this.#view = view;
    this.draw();
    this.#onMove();
  }

  #inView() {
    const { scrollTop, clientHeight } = this.#scroller;
    const rows = this.#rows.slice(
      Math.floor(scrollTop / ROW),
      Math.ceil((scrollTop + clientHeight - AXIS) / ROW),
    );
    return rows.slice(0, MOST_FETCHED);
  }

  #at(event) {
    const y = event.offsetY - AXIS + this.#scroller.scrollTop;
    const row = event.offsetY > AXIS ? this.#rows[Math.floor(y / ROW)] : undefined;
    const { since, until } = this.#window;
    const time = since + this.shareAt(event) * (until - since);
    const lane = laneAt(this.bars.of(row?.origin)?.lanes ?? [], y % ROW) ?? [];
    const within = (slack) => lane.find(({ start, end }) => start - slack <= time && time <= end + slack);
    return { row, bar: within(0) ?? within((3 * (until - since)) / this.pixels) };
  }

  #stepAt(event) {
    const { since, until } = this.#window;
    const away = ([time]) => Math.abs((time - since) / (until - since) - this.shareAt(event)) * this.pixels;
    const [nearest] = this.bars.steps.filter((mark) => away(mark) < 20).sort((a, b) => away(a) - away(b));
    if (!nearest) return null;
    const [time, step, isAgain] = nearest;
    const note = isAgain && "The run went back, and made it again.";
    return [`Step ${integer(step)}`, `logged at ${moment(time, 0.1)}`, note];
  }

  #linesAt(event) {
    const { row, bar } = this.#at(event);
    if (!bar) return event.offsetY <= AXIS ? this.#stepAt(event) : null;
    const { start, end, queued, unpacking, packing, outcome } = bar;
    const heading = `${title(bar)}${bar.is_mixed ? " and others" : ""} on ${row.name}${bar.guest ? `, for ${bar.guest}` : ""}`;
    const when = `${duration(end - start)}, from ${moment(start, 1e-3)}`;
    if (bar.count) {
      const merged = `${count(bar.count, "bar")}, which took ${duration(bar.seconds)}. Zoom in to part them.`;
      return [heading, when, merged, bar.raised && `${bar.raised} raised`];
    }
    const parts = Object.entries({ queued, unpacking, packing }).filter(([, seconds]) => seconds);
    return [
      heading,
      when,
      parts.map(([part, seconds]) => `${part} ${duration(seconds)}`).join(" · "),
      [bar.call, bar.parent && `within ${bar.parent}`, OUTCOMES[outcome] ?? outcome]
        .filter(Boolean)
        .join(" · "),
    ];
  }
}

function labelOf({ origin, name, mark, isChosen }) {
  const classes = `div.label${mark ? `.marked.${mark.level}` : ""}${isChosen ? ".chosen" : ""}`;
  return selecting(element(classes, element("span.clip", name), mark && element("span", mark.sign)), origin);
}
