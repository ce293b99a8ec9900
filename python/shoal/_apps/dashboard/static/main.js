// Keeps the page up to date, with one request under way at a time.

import { showBottleneck } from "./bottleneck.js";
import { ranksIn } from "./cells.js";
import { Curves } from "./curves.js";
import { $, fill } from "./dom.js";
import { Episodes } from "./episodes.js";
import { listenToFinder, showFinder } from "./finder.js";
import { duration } from "./format.js";
import { marksOf, showHealth } from "./health.js";
import { showMeshes } from "./meshes.js";
import { showMethods } from "./methods.js";
import { interval, noteCost } from "./pace.js";
import { showLog, showRank } from "./rank.js";
import { ask } from "./server.js";
import { showServing } from "./serving.js";
import { Tabs } from "./tabs.js";
import { Timeline } from "./timeline.js";

const RETRY_SECONDS = 10;

const timeline = new Timeline({ onMove: () => update(), onSelect: select });
const episodes = new Episodes({ onChange: () => update() });
const curves = new Curves({ onChange: () => update(), onStep: openStep });
const tabs = new Tabs({ onChange: () => update() });
let overview;
let marks = new Map();
let picked; // by the user; until then the page follows the first suspect
let isDue = true; // for a new look at the run
let isAsking = false;
let detailed; // the rank that was last asked about
let timer;

const usual = () => (overview?.learning?.has_output ? 0 : (overview?.meshes[1]?.ranks[0]?.origin ?? 0));
const chosen = () => picked ?? marks.keys().next().value ?? usual();

function openStep(step) {
  if (!overview.learning?.has_episodes) return;
  episodes.goTo(step);
  tabs.open("episodes");
}

/** What the open tab lacks. The others are not kept up to date. */
function wanted() {
  if (isDue) {
    detailed = undefined;
    for (const part of [curves, episodes]) part.expire();
    if (timeline.bars.isDue) timeline.bars.expire();
  }
  if (tabs.current === "learning") return curves.query();
  if (tabs.current === "episodes") return episodes.query();
  const isNew = detailed !== chosen();
  detailed = chosen();
  return { ...timeline.query(), ...(isNew && { rank: detailed }) };
}

function select(origin) {
  picked = origin;
  tabs.open("workers");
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
  const lag =
    timeline.bars.seconds > 2 * seconds ? `, the timeline every ${duration(timeline.bars.seconds)}` : "";
  fill($("pace"), seconds > 0 && `Refreshes every ${seconds} s${lag}`);
  $("refresh").hidden = !seconds;
}

/** Asks until the page shows what is wanted, which an answer or the user may change meanwhile. */
async function update() {
  if (isAsking) return;
  isAsking = document.body.ariaBusy = true;
  try {
    while (!document.hidden) {
      const query = wanted();
      if (!Object.keys(query).length) break;
      const [look, isFirst] = [Number(isDue), !overview];
      isDue = false;
      const answer = await ask({ ...query, look });
      const began = performance.now();
      show(answer);
      if (!look) continue;
      document.body.offsetHeight; // lays the page out now, so that this is counted
      if (!isFirst) noteCost(answer.cost, (performance.now() - began) / 1000);
      schedule(overview.is_final ? 0 : interval(overview.workers));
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
    const before = JSON.stringify([...marks]);
    overview = answer.overview;
    for (const mesh of overview.meshes) mesh.ranks = ranksIn(mesh.ranks);
    marks = marksOf(overview.findings);
    // News is worth the cost of its bars at once.
    if (!answer.timeline && JSON.stringify([...marks]) !== before) timeline.bars.expire();
    document.querySelector("main").hidden = false;
    tabs.setRun(overview.learning);
    curves.setRun(overview);
    showHealth(overview);
    showBottleneck(overview);
    showMeshes(overview, marks, chosen());
    showFinder(overview);
    showServing(overview);
    showMethods(overview.methods);
    timeline.setRun(overview, marks);
    timeline.choose(chosen(), false);
  }
  if (answer.rank?.origin === chosen())
    showRank(answer.rank, marks.get(chosen()), overview.learning?.has_output);
  if (answer.charts) curves.show(answer.charts);
  if (answer.output) showLog($("output"), 0, answer.output);
  if (answer.episodes) episodes.show(answer.episodes);
  if (answer.timeline) timeline.setBars(answer.timeline);
  else if (answer.overview?.is_final) timeline.bars.expire();
  timeline.draw();
}

document.addEventListener("click", ({ target }) => {
  const origin = target.closest("[data-origin]")?.dataset.origin;
  if (origin === undefined) return;
  select(Number(origin));
  if (target.matches("button")) $("rank").scrollIntoView({ block: "nearest" });
});
listenToFinder(select);
document.addEventListener("visibilitychange", update);
$("refresh").addEventListener("click", () => {
  timeline.bars.expire();
  refresh();
});
update();
