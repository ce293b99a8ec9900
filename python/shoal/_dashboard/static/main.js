// Keeps the page up to date, with one request under way at a time.

import { $, fill } from "./dom.js";
import { marksOf, showHealth } from "./health.js";
import { showMeshes } from "./meshes.js";
import { showMethods } from "./methods.js";
import { interval, noteCost } from "./pace.js";
import { showRank } from "./rank.js";
import { ask } from "./server.js";
import { Timeline } from "./timeline.js";

const RETRY_SECONDS = 10;

const timeline = new Timeline({ onMove: () => update(), onSelect: select });
let overview;
let marks = new Map();
let picked; // by the user; until then the page follows the first suspect
let isDue = true; // for a new look at the run
let isAsking = false;
let answered; // the latest query
let timer;

const chosen = () => picked ?? marks.keys().next().value ?? overview?.meshes[1]?.ranks[0]?.[0] ?? 0;
const wanted = () => ({ rank: chosen(), ...timeline.query });

function select(origin) {
  picked = origin;
  showMeshes(overview, marks, origin);
  timeline.choose(origin, true);
  timeline.draw();
  update();
}

function refresh() {
  isDue = true;
  update();
}

function schedule(seconds) {
  clearTimeout(timer);
  if (seconds) timer = setTimeout(refresh, seconds * 1000);
  fill($("pace"), seconds > 0 && `Refreshes every ${seconds} s`);
  $("refresh").hidden = !seconds;
}

/** Asks until the page shows what is wanted, which an answer or the user may change meanwhile. */
async function update() {
  if (isAsking) return;
  isAsking = document.body.ariaBusy = true;
  try {
    while (!document.hidden && (isDue || JSON.stringify(wanted()) !== answered)) {
      const [query, look, isFirst] = [wanted(), Number(isDue), !overview];
      [isDue, answered] = [false, JSON.stringify(query)];
      const answer = await ask({ ...query, look });
      const began = performance.now();
      show(answer);
      if (!look) continue;
      document.body.offsetHeight; // lays the page out now, so that this is counted
      if (!isFirst) noteCost(answer.cost, (performance.now() - began) / 1000);
      schedule(overview.is_final ? 0 : interval());
    }
  } catch (error) {
    fill($("error"), error.message, overview && " What is below may be out of date.");
    $("error").hidden = false;
    schedule(error.isLasting ? 0 : RETRY_SECONDS);
  }
  isAsking = document.body.ariaBusy = false;
}

function show(answer) {
  $("error").hidden = true;
  if (answer.overview) {
    overview = answer.overview;
    marks = marksOf(overview.findings);
    document.querySelector("main").hidden = false;
    showHealth(overview);
    showMeshes(overview, marks, chosen());
    showMethods(overview.methods);
    timeline.setRun(overview, marks);
    timeline.choose(chosen(), false);
  }
  if (answer.rank?.origin === chosen()) showRank(answer.rank, marks.get(chosen()));
  if (answer.timeline) timeline.setBars(answer.timeline);
  timeline.draw();
}

document.addEventListener("click", ({ target }) => {
  const origin = target.closest("[data-origin]")?.dataset.origin;
  if (origin === undefined) return;
  select(Number(origin));
  if (target.matches("button")) $("rank").scrollIntoView({ block: "nearest" });
});
document.addEventListener("visibilitychange", update);
$("refresh").addEventListener("click", refresh);
update();
