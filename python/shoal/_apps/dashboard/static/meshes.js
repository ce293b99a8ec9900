// A card for each mesh, and one for the GPUs.

import { PHASES, cellsOf, groupOf, linesOf, ranksToACell, tally } from "./cells.js";
import { $, drawing, element, fill, isStale, selecting, styled } from "./dom.js";
import { bytes, cores, count, integer, percent } from "./format.js";
import { KINDS } from "./health.js";
import { explain } from "./tooltip.js";

const MOST_ENLARGED = 32;

const sizeOf = (cells) => (cells > 160 ? "large" : cells > 24 ? "medium" : "small");
const folding = (each) => (each > 1 ? `, ${each} to a cell` : "");

let latest;

export function showMeshes(overview, marks, chosen) {
  const meshes = overview.meshes.map((mesh) => ({ ...mesh, cells: cellsOf(mesh.ranks, marks) }));
  const { gpus } = overview;
  latest = { ...overview, meshes };
  const cards = $("meshes").children;
  const wanted = meshes.length + Boolean(gpus);
  while (cards.length > wanted) $("meshes").lastChild.remove();
  while (cards.length < wanted) {
    $("meshes").append(
      element("article", element("div.title"), element("div.meter"), element("div"), element("div.charts")),
    );
  }
  meshes.forEach((mesh, index) => showMesh(cards[index], mesh, chosen));
  if (gpus) showGpus(cards[meshes.length], gpus);

  const phases = tally(meshes.slice(1).flatMap(({ ranks }) => ranks.map(({ phase }) => groupOf(phase))));
  fill(
    $("phases"),
    ...PHASES.map((phase) =>
      element("span", element(`i.key.phase-${phase}`), `${integer(phases.get(phase) ?? 0)} ${phase}`),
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

function showMesh(card, { name, shape, inside, busy, ranks, cells, usage }, chosen) {
  const axes = Object.entries(shape).map(([axis, size]) => `${axis} ${size}`);
  const size = axes.length > 1 ? axes.join(" × ") : count(Object.values(shape)[0] ?? ranks.length, "rank");
  const hasEnded = ranks.every(({ phase }) => phase === "stopped" || phase === "dead");
  const grid = showCard(card, {
    name: name || "driver",
    about: name && `${size}${folding(ranksToACell(ranks.length))}`,
    busy,
    cells: ranks.length,
    charts: chartsOf(usage, [cores, bytes, (threads) => count(threads, "thread")], hasEnded),
  });
  if (inside) return fill(grid, element("span.quiet", `In the workers of ${inside}`));

  const isNumbered = name && sizeOf(ranks.length) === "small";
  grid.classList.toggle("crowded", cells.filter(({ mark }) => mark).length > MOST_ENLARGED);
  // A thousand cells are too many to make anew each time.
  if (grid.querySelectorAll("[data-origin]").length !== cells.length || !cells.length)
    fill(grid, ...cells.map(() => element("div")));
  cells.forEach(({ ranks: some, shows: { origin, rank, phase }, mark }, index) => {
    const cell = grid.children[index];
    const marked = mark ? ` marked ${mark.level}` : "";
    const classes = `cell phase-${groupOf(phase)}${marked}${some.some((one) => one.origin === chosen) ? " chosen" : ""}`;
    const text = mark ? mark.sign : isNumbered ? `${rank}` : "";
    if (cell.dataset.origin !== `${origin}`) selecting(cell, origin);
    if (cell.className !== classes) cell.className = classes;
    if (cell.textContent !== text) cell.textContent = text;
  });
}

function showGpus(card, { count: devices, names, cells, usage }) {
  const grid = showCard(card, {
    name: count(devices, "GPU"),
    about: `${names.join(", ")}${folding(cells[0].at(-1))}`,
    busy: usage.at(-1)[0],
    cells: devices,
    charts: chartsOf(usage, [(busy) => `${percent(busy)} busy`, bytes], latest.is_final),
  });
  const shares = cells.map(([, , , busy]) => percent(busy));
  if (!isStale(grid, shares)) return;
  fill(grid, ...shares.map((share) => styled(element("div.cell.gpu"), { "--busy": share })));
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
    made.title = `So far: ${peak}`;
    return made;
  });
}

explain($("meshes"), ({ target }) => {
  if (!target.matches(".cell")) return null;
  const placeOf = (node) => [...node.parentNode.children].indexOf(node);
  if (target.matches(".gpu")) {
    const [host, index, name, busy, used, total, among] = latest.gpus.cells[placeOf(target)];
    return [
      `GPU ${index}${host && ` on ${host}`}`,
      name,
      `${percent(busy)} busy`,
      `${bytes(used)} of ${bytes(total)}`,
      among > 1 && `The least busy of ${among}`,
    ];
  }
  const mesh = latest.meshes[placeOf(target.closest(".mesh"))];
  return linesOf(mesh.name, mesh.cells[placeOf(target)]);
});
