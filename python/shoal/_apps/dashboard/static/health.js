// The top of the page: the run, the findings and the doctor's verdict.

import { $, element, fill, plain, selecting } from "./dom.js";
import { count, duration, integer } from "./format.js";

export const KINDS = {
  died: { sign: "✕", word: "Died", level: "fault" },
  hang: { sign: "‖", word: "Hang", level: "fault" },
  straggler: { sign: "▲", word: "Straggler", level: "warning" },
  stall: { sign: "◆", word: "Stall", level: "warning" },
};
const RESTARTED = { sign: "↻", word: "Restarted" };
const CONDITIONS = { running: "Running", ended: "Ended", lost: "Cut off", elsewhere: "On another host" };
const MOST_FINDINGS = 50;

const markOf = ({ kind, level }) => ({
  ...(kind === "died" && level === "warning" ? RESTARTED : KINDS[kind]),
  kind,
  level,
});

/** The worst of each kind first, so that many deaths cannot push a hang out of sight. */
function inTurn(findings) {
  const firsts = findings.filter((found) => findings.find(({ kind }) => kind === found.kind) === found);
  return [...new Set([...firsts, ...findings])];
}

/** Each suspect's worst finding by its origin, with one suspect of each finding ahead of the rest. */
export function marksOf(findings) {
  const leading = inTurn(findings).flatMap(({ ranks }) => ranks.slice(0, 1));
  const marks = new Map(leading.map((origin) => [origin, null]));
  for (const finding of findings) {
    for (const origin of finding.ranks) if (!marks.get(origin)) marks.set(origin, markOf(finding));
  }
  return marks;
}

export function showHealth({ id, name, condition, age, hosts, workers, findings, verdict, notes, learning }) {
  const title = plain(`${findings.length ? `${markOf(findings[0]).sign} ` : ""}${name} · Shoal`);
  if (document.title !== title) document.title = title;
  fill($("name"), name);
  fill($("condition"), CONDITIONS[condition]);
  $("condition").className = condition;
  const step = Number.isInteger(learning?.step) && `step ${integer(learning.step)} · `;
  fill($("about"), step, `${duration(age)} · ${count(workers, "worker")} on ${count(hosts, "host")}`);

  const left = findings.length - MOST_FINDINGS;
  fill(
    $("findings"),
    ...inTurn(findings).slice(0, MOST_FINDINGS).map(itemOf),
    left > 0 && element("li.quiet", `and ${count(left, "more finding")}`),
  );
  fill(
    $("verdict"),
    element("b", "Verdict"),
    element("p", [verdict.text, ...notes].join("\n")),
    element("span.quiet", "For stacks: ", element("code", `shoal doctor ${id}`)),
  );
}

function itemOf(finding) {
  const { sign, word, level, text, ranks } = { ...finding, ...markOf(finding) };
  const [first, ...rest] = text.split(/\s*\n\s*/);
  const story = element("p", first, element("span.quiet", ` ${rest.join(" · ")}`));
  story.title = plain(text);
  const show = ranks.length > 0 && selecting(element("button", "Show"), ranks[0]);
  return element(`li.${level}`, element("b", `${sign} ${word}`), story, show);
}
