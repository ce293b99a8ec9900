// The charts of logged figures: which are shown, over which steps, and beside which runs.

import { Chart } from "./chart.js";
import { $, element, fill, isStale, plain, styled } from "./dom.js";
import { figure, integer } from "./format.js";

const MOST_BESIDE = 7;
const MOST_SHOWN = 60;
// The colours of the bottleneck's bar.
const TIMES = ["train", "sample", "tools", "reward", "push"].map((name) => `seconds/${name}`);
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export class Curves {
  #charts = new Map(); // by the name of their first line
  #beside = JSON.parse(sessionStorage.getItem("beside") ?? "[]");
  #steps = {}; // `first` and `last`, while it is zoomed
  #asked;
  #answer;
  #run;
  #onChange;
  #onStep;

  constructor({ onChange, onStep }) {
    [this.#onChange, this.#onStep] = [onChange, onStep];
    $("compare").addEventListener("change", ({ target }) => this.#compare([...this.#beside, target.value]));
    $("beside").addEventListener("click", ({ target }) => {
      const id = target.closest("button")?.value;
      if (id) this.#compare(this.#beside.filter((other) => other !== id));
    });
    $("all-steps").addEventListener("click", () => this.#zoom({}));
    for (const id of ["smoothing", "names"]) $(id).addEventListener("input", () => this.#draw());
    new ResizeObserver(() => this.#draw()).observe($("curves").firstElementChild);
  }

  expire() {
    this.#asked = undefined;
  }

  /** What to ask the server for. */
  query() {
    const query = { charts: 1, beside: this.#beside.join("/"), ...this.#steps };
    const before = this.#asked;
    this.#asked = JSON.stringify(query);
    return before === this.#asked ? {} : query;
  }

  setRun({ name, learning }) {
    this.#run = { name, ...learning };
    $("driver").hidden = !learning?.has_output;
  }

  show(answer) {
    this.#answer = answer;
    this.#beside = this.#beside.filter((id) => answer.others.some((run) => run.id === id));
    this.#draw();
  }

  #compare(ids) {
    this.#beside = ids;
    sessionStorage.setItem("beside", JSON.stringify(ids));
    $("compare").value = "";
    this.#onChange();
  }

  #zoom(steps) {
    this.#steps = steps;
    this.#onChange();
  }

  #draw() {
    if (!this.#answer || !$("curves").offsetParent) return;
    const { charts, beside, others, rollbacks } = this.#answer;
    const runs = [this.#run.name, ...beside.map((id) => this.#nameOf(others.find((run) => run.id === id)))];
    this.#showControls(runs);

    const wanted = $("names").value.trim().toLowerCase();
    const isWanted = ({ name }) => name.toLowerCase().includes(wanted);
    const matching = charts.filter(({ lines }) => lines.some(isWanted));
    const constants = wanted ? [] : matching.filter(isConstant);
    const shown = matching.filter((chart) => !constants.includes(chart)).slice(0, MOST_SHOWN);
    const left = matching.length - constants.length - shown.length;
    const note =
      this.#run.trouble ??
      (!charts.length
        ? "No figures yet. shoal.log(step, reward=…) adds some."
        : !matching.length
          ? "No figure has such a name."
          : left > 0 && `${left} charts are left out. Filter by name to see them.`);
    fill($("no-curves"), note);
    fill(
      $("constants"),
      ...constants.map(({ lines: [{ name, latest }] }) =>
        element("div", element("dt.clip", name), element("dd", `always ${figure(latest)}`)),
      ),
    );

    const before = this.#charts;
    const handlers = { onZoom: (first, last) => this.#zoom({ first, last }), onStep: this.#onStep };
    this.#charts = new Map(shown.map((one) => [keyOf(one), before.get(keyOf(one)) ?? new Chart(handlers)]));
    const nodeOf = (chart) => this.#charts.get(keyOf(chart)).node;
    const more = shown.filter((chart) => !chart.is_main && !wanted);
    place($("main-charts"), shown.filter((chart) => !more.includes(chart)).map(nodeOf));
    place($("more-charts"), more.map(nodeOf));
    $("more").hidden = !more.length && !constants.length;

    const smoothing = 1 - 0.65 ** $("smoothing").value;
    const widths = shown.map((chart) => nodeOf(chart).clientWidth); // all at once, for one layout
    const steps = spanOf(charts);
    shown.forEach((chart, index) => {
      const lines = dressed(chart, runs);
      const picture = { title: chart.title, lines, steps, rollbacks, smoothing, width: widths[index] };
      if (isStale(nodeOf(chart), picture)) this.#charts.get(keyOf(chart)).draw(picture);
    });
  }

  /** A resumed run has its first start's name. */
  #nameOf({ id, name }) {
    const namesakes = [this.#run, ...this.#answer.others].filter((run) => run.name === name);
    return namesakes.length > 1 ? `${name} (${id.slice(-6)})` : name;
  }

  #showControls(runs) {
    const { beside, others } = this.#answer;
    const choices = others
      .filter(({ id }) => !beside.includes(id))
      .map((run) => [`${this.#nameOf(run)} · ${dates.format(Math.min(1000 * run.started, 8e15))}`, run.id]);
    if (isStale($("compare"), choices)) {
      const options = [["Compare with…", ""], ...choices].map(([text, id]) => new Option(plain(text), id));
      $("compare").replaceChildren(...options);
    }
    $("compare").hidden = !choices.length || beside.length >= MOST_BESIDE;
    const chips = runs.map((name, run) => {
      const key = styled(element("i.key"), { background: `var(--curve-${run})` });
      const chip = element(run ? "button.clip" : "span.clip", key, name, run > 0 && " ✕");
      return run ? Object.assign(chip, { value: beside[run - 1], title: "Remove this run" }) : chip;
    });
    fill($("beside"), ...(beside.length ? chips : []));
    const { first, last } = this.#steps;
    $("all-steps").hidden = last === undefined;
    fill($("all-steps"), last !== undefined && `Steps ${integer(first)} to ${integer(last)} ✕`);
  }
}

const keyOf = ({ lines }) => lines[0].name;

/** Such as a count of restarts that stays 0, which needs no chart. */
function isConstant({ lines, is_main: isMain }) {
  const [{ name, points }] = lines;
  const isFlat = (line) =>
    line.name === name &&
    !line.not_finite.length &&
    line.points.every(([, ...values]) => values.every((value) => value === points[0][1]));
  return !isMain && points.length > 1 && lines.every(isFlat);
}

/** All charts have the same steps, so that they can be read against each other. */
function spanOf(charts) {
  let [first, last] = [Infinity, -Infinity];
  for (const { points, not_finite: gaps } of charts.flatMap(({ lines }) => lines)) {
    for (const step of [points[0]?.[0], points.at(-1)?.[0], gaps[0], gaps.at(-1)]) {
      if (step !== undefined) [first, last] = [Math.min(first, step), Math.max(last, step)];
    }
  }
  return first <= last ? [first, last] : [0, 1];
}

/** Colours tell runs apart if there are several, and else names. */
function dressed({ title, lines }, runs) {
  const spare = [0, 1, 2, 3, 4, 5, 6, 7].filter((at) => !lines.some(({ name }) => name === TIMES[at]));
  return lines.map((line) => {
    const { name, run } = line;
    const own = TIMES.includes(name) ? TIMES.indexOf(name) : spare.shift();
    const hasPrefix = name.startsWith(`${title}/`) || name.startsWith(`${title}_`);
    const short = hasPrefix ? name.slice(title.length + 1) : name;
    return {
      ...line,
      colour: `var(--curve-${runs.length > 1 ? run : own})`,
      label: runs.length > 1 ? runs[run] : short,
      isLimit: name === "staleness_bound",
    };
  });
}

function place(parent, nodes) {
  const isSame =
    nodes.length === parent.children.length && nodes.every((node, at) => parent.children[at] === node);
  if (!isSame) parent.replaceChildren(...nodes);
}
