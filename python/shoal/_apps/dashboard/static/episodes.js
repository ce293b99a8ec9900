// The episode viewer: which step and which of its episodes are shown.

import { $, element, fill, isStale } from "./dom.js";
import { count, figure, integer } from "./format.js";
import { showTranscript, versionsOf } from "./transcript.js";

export class Episodes {
  #view = {}; // without a `step` it follows the latest
  #asked;
  #answer;
  #onChange;

  constructor({ onChange }) {
    this.#onChange = onChange;
    const on = (id, kind, change) =>
      $(id).addEventListener(kind, (event) => this.#move(change(event.target)));
    const stepIn = ({ value }) => ({
      step: value === "" ? undefined : Math.min(2 ** 53, Math.max(0, Math.round(value))),
    });
    on("previous-step", "click", () => ({ step: this.#answer.previous }));
    on("next-step", "click", () => ({ step: this.#answer.next }));
    on("latest-step", "click", () => ({ step: undefined }));
    on("step", "change", stepIn);
    on("step-slider", "input", stepIn);
    on("find", "input", ({ value }) => ({ find: value }));
    on("failed", "click", () => ({ failed: Number(!this.#view.failed) }));
    $("episode-list").addEventListener("click", ({ target }) => this.#choose(target.closest("button")));
    $("episode-list").addEventListener("keydown", (event) => {
      const side = { ArrowUp: "previousElementSibling", ArrowDown: "nextElementSibling" }[event.key];
      if (!side) return;
      event.preventDefault();
      this.#choose(event.target[side]);
    });
  }

  expire() {
    this.#asked = undefined;
  }

  goTo(step) {
    this.#view = { ...this.#view, step };
  }

  /** What to ask the server for. */
  query() {
    const given = Object.entries(this.#view).filter(([, value]) => value !== undefined);
    const before = this.#asked;
    this.#asked = JSON.stringify(given);
    return before === this.#asked ? {} : { episodes: 1, ...Object.fromEntries(given) };
  }

  show(answer) {
    const { step, first, last, previous, next, found = 0, total, rows = [], unlisted, chosen } = answer;
    const hasMoved = step !== this.#answer?.step;
    this.#answer = answer;
    if (hasMoved || document.activeElement !== $("step")) $("step").value = step ?? "";
    Object.assign($("step-slider"), { min: first ?? 0, max: last ?? 0 });
    if (!$("step-slider").matches(":active")) $("step-slider").value = step ?? 0;
    $("previous-step").disabled = !Number.isInteger(previous);
    $("next-step").disabled = !Number.isInteger(next);
    $("latest-step").ariaPressed = this.#view.step === undefined;
    $("failed").ariaPressed = Boolean(this.#view.failed);
    fill($("found"), found < total && `${integer(found)} of `, `${count(total, "episode")} kept`);

    const rewards = rows.map(({ reward }) => reward).filter((reward) => reward !== null);
    const extremes = [Math.min(...rewards), Math.max(...rewards)];
    if (isStale($("episode-list"), rows)) {
      const more = unlisted > 0 && element("p.quiet.note", `and ${count(unlisted, "more episode")}`);
      fill($("episode-list"), ...rows.map((row) => rowOf(row, extremes)), more);
    }
    for (const row of $("episode-list").children) row.ariaCurrent = row.value === chosen.id;
    showTranscript(chosen, this.#view.find);
  }

  /** It stops following, or a new step would take the episode away from its reader. */
  #choose(row) {
    if (!row?.value) return;
    row.focus();
    this.#move({ step: this.#answer.step, episode: row.value });
  }

  #move(change) {
    this.#view = { ...this.#view, ...change };
    this.#onChange();
  }
}

function rowOf(row, [least, most]) {
  const { reward, ending, split, turns, calls } = row;
  const standing =
    reward === null || least === most ? "" : reward === most ? "best" : reward === least ? "worst" : "";
  const facts = [count(turns, "turn"), calls > 0 && count(calls, "tool call"), versionsOf(row.versions)];
  const mishap = (ending !== "stop" && ending) || (row.has_failed && "failed");
  const made = element(
    `button${row.is_undone ? ".undone" : ""}`,
    element(`b.reward.${standing}`, reward === null ? "–" : figure(reward)),
    element(
      "span.facts.clip",
      row.is_undone && element("span.tag.warning", "undone"),
      split && split !== "train" && element("span.tag", split),
      mishap && element(`span.tag.${row.has_failed ? "fault" : "warning"}`, mishap),
      facts.filter(Boolean).join(" · "),
    ),
    element("span.clip", row.glimpse),
  );
  return Object.assign(made, { value: row.id });
}
