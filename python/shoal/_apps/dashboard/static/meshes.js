// A card for each mesh, and one for the GPUs.

import { $, drawing, element, fill, isStale, selecting, styled } from "./dom.js";
import { bytes, cores, count, integer, label, percent } from "./format.js";
import { KINDS } from "./health.js";
import { explain } from "./tooltip.js";

const PHASES = ["running", "idle", "starting", "stopped", "dead"];

const sizeOf = (cells) => (cells > 160 ? "large" : cells > 24 ? "medium" : "small");
const groupOf = (phase) => (PHASES.includes(phase) ? phase : "starting");

let latest;

export function showMeshes(overview, marks, chosen) {
  latest = { ...overview, marks };
  const { meshes, gpus } = overview;
  const cards = $("meshes").children;
  const wanted = meshes.length + Boolean(gpus);
  while (cards.length > wanted) $("meshes").lastChild.remove();
  while (cards.length < wanted) {
    $("meshes").append(
      element("article", element("div.title"), element("div.meter"), element("div"), element("div.charts")),
    );
  }
  meshes.forEach((mesh, index) => showMesh(cards[index], mesh, marks, chosen));
  if (gpus) showGpus(cards[meshes.length], gpus);

  const phases = meshes.slice(1).flatMap(({ ranks }) => ranks.map(([, , phase]) => groupOf(phase)));
  const among = (phase) => phases.filter((other) => other === phase).length;
  fill(
    $("phases"),
    ...PHASES.map((phase) =>
      element("span", element(`i.key.phase-${phase}`), `${integer(among(phase))} ${phase}`),
    ),
    ...Object.values(KINDS).map(({ sign, word, level }) =>
      element("span", element(`b.${level}`, sign), word.toLowerCase()),
    ),
  );
}

/** Returns the card's grid. */
function showCard(card, { name, about, busy, cells, charts }) {
  const [title, meter, grid, below] = card.children;
  if (isStale(card, sizeOf(cells))) {
    card.className = `panel mesh ${sizeOf(cells)}`;
    grid.className = `grid ${sizeOf(cells)}`;
  }
  const share = busy === null ? element("span") : element("span", element("b", percent(busy)), " busy");
  fill(title, element("h3", name), element("span.quiet.clip", about), share);
  fill(meter, styled(element("i"), { width: percent(busy ?? 0) }));
  fill(below, ...charts);
  return grid;
}

function showMesh(card, { name, shape, inside, busy, ranks, usage }, marks, chosen) {
  const axes = Object.entries(shape).map(([axis, size]) => `${axis} ${size}`);
  const size = axes.length > 1 ? axes.join(" × ") : count(Object.values(shape)[0] ?? ranks.length, "rank");
  const hasEnded = ranks.every(([, , phase]) => phase === "stopped" || phase === "dead");
  const grid = showCard(card, {
    name: name || "driver",
    about: name && size,
    busy,
    cells: ranks.length,
    charts: chartsOf(usage, [cores, bytes, (threads) => count(threads, "thread")], hasEnded),
  });
  if (inside) return fill(grid, element("span.quiet", `In the workers of ${inside}`));

  const isNumbered = name && sizeOf(ranks.length) === "small";
  const cells = ranks.map(([origin, rank, phase]) => {
    const mark = marks.get(origin) ?? (phase === "dead" && KINDS.died);
    const classes = `cell phase-${groupOf(phase)}${mark ? ` marked ${mark.level}` : ""}`;
    return [
      origin,
      origin === chosen ? `${classes} chosen` : classes,
      mark ? mark.sign : isNumbered ? `${rank}` : "",
    ];
  });
  // A thousand cells are too many to make anew each time.
  if (
    isStale(
      grid,
      cells.map(([origin]) => origin),
    )
  )
    fill(grid, ...cells.map(([origin]) => selecting(element("div"), origin)));
  cells.forEach(([, classes, text], index) => {
    const cell = grid.children[index];
    if (cell.className !== classes) cell.className = classes;
    if (cell.textContent !== text) cell.textContent = text;
  });
}

function showGpus(card, { devices, usage }) {
  const grid = showCard(card, {
    name: count(devices.length, "GPU"),
    about: [...new Set(devices.map(({ name }) => name))].join(", "),
    busy: usage.at(-1)[0],
    cells: devices.length,
    charts: chartsOf(usage, [(busy) => `${percent(busy)} busy`, bytes], latest.is_final),
  });
  if (!isStale(grid, devices)) return;
  fill(grid, ...devices.map(({ busy }) => styled(element("div.cell.gpu"), { "--busy": percent(busy) })));
}

/** For each column of the history, a line from zero, under its latest value or, after the end, its peak. */
function chartsOf(history, wordings, hasEnded) {
  if (!history.length) return [];
  return wordings.map((wording, column) => {
    const values = (history.length > 1 ? history : [...history, ...history]).map((sample) => sample[column]);
    const top = Math.max(...values, 0.1);
    const points = values.map((value, index) => `${index},${(17 - (15 * value) / top).toFixed(1)}`).join(" ");
    const last = values.length - 1;
    const chart = drawing("svg", { viewBox: `0 0 ${last} 18`, preserveAspectRatio: "none" });
    chart.append(
      drawing("polygon", { points: `0,18 ${points} ${last},18` }),
      drawing("polyline", { points }),
    );
    const peak = `peak ${wording(Math.max(...values))}`;
    const made = element("div", element("div.quiet.clip", hasEnded ? peak : wording(values[last])), chart);
    made.title = `Since the run began: ${peak}`;
    return made;
  });
}

explain($("meshes"), ({ target }) => {
  if (!target.matches(".cell")) return null;
  const placeOf = (node) => [...node.parentNode.children].indexOf(node);
  if (target.matches(".gpu")) {
    const {
      index,
      host,
      name,
      busy,
      used_bytes: used,
      total_bytes: total,
    } = latest.gpus.devices[placeOf(target)];
    return [
      `GPU ${index}${host && ` on ${host}`}`,
      name,
      `${percent(busy)} busy`,
      `${bytes(used)} of ${bytes(total)}`,
    ];
  }
  const mesh = latest.meshes[placeOf(target.closest(".mesh"))];
  const [origin, rank, phase, method] = mesh.ranks[placeOf(target)];
  return [
    label(mesh.name, rank),
    method ? `${phase}, in ${method}()` : phase,
    latest.marks.get(origin)?.word,
  ];
});
