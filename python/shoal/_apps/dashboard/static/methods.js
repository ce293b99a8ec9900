// The table of where each method's time went.

import { colourOf } from "./colours.js";
import { $, element, fill, isStale, selecting, styled } from "./dom.js";
import { duration, integer, label, title } from "./format.js";
import { KINDS } from "./health.js";

const PARTS = ["queued", "moving", "running"];
const NOTES = new Map(Object.entries({ span: "span", stream: "stream", push: "weights" }));
const MINOR_SHARE = 0.005;

const totalOf = (method) => (method.queued + method.moving + method.running) / (method.ranks || 1);

let latest;
let showsAll = false;

export function showMethods(methods) {
  latest = methods;
  $("accounts").hidden = !methods.length;
  if (!isStale($("methods"), [methods, showsAll])) return;
  const most = Math.max(...methods.map(totalOf), 1e-9);
  const major = methods.filter(
    (method) => method.raised || method.straggler || totalOf(method) >= MINOR_SHARE * most,
  );
  const rows = [...(showsAll ? methods : major)].sort((a, b) => !a.mesh - !b.mesh);
  fill(
    $("methods"),
    ...rows.map((method, index) => rowOf(method, most, method.mesh !== rows[index - 1]?.mesh)),
  );
  $("minor").hidden = major.length === methods.length;
  fill($("minor"), `${showsAll ? "Hide" : "Show"} ${methods.length - major.length} that took little time`);
}

$("minor").addEventListener("click", () => {
  showsAll = !showsAll;
  showMethods(latest);
});

function rowOf(method, most, isFirst) {
  const { mesh, kind, ranks, calls, raised, longest, straggler } = method;
  const time = (seconds) =>
    seconds ? element("td.number", duration(seconds)) : element("td.number.quiet", "–");
  const parts = PARTS.map((part) =>
    styled(element(`i.key.part.${part}`), {
      width: `${((100 * method[part]) / (ranks || 1) / most).toFixed(1)}%`,
    }),
  );
  const key = styled(element(kind === "span" ? "i.key.span" : "i.key"), {
    background: `var(${colourOf(method)})`,
  });
  return element(
    isFirst ? "tr.first" : "tr",
    element("td", isFirst && (mesh || "driver")),
    element("td", key, title(method), NOTES.has(kind) && element("span.quiet", ` ${NOTES.get(kind)}`)),
    element("td.number", integer(calls)),
    raised ? element("td.number.fault", integer(raised)) : element("td.number.quiet", "–"),
    ...PARTS.map((part) => time(method[part] / (calls || 1))),
    time(longest),
    element("td.total", element("div.parts", ...parts)),
    time(totalOf(method)),
    element("td.warning", ...(straggler ? wordsFor(mesh, straggler) : [])),
  );
}

function wordsFor(mesh, { origin, rank, seconds, others }) {
  const name = `${KINDS.straggler.sign} ${label(mesh, rank)}`;
  const figures = ` ${duration(seconds)} against ${duration(others)}`;
  return [origin === null ? name : selecting(element("button", name), origin), figures];
}
