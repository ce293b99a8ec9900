// A mesh's ranks as cells. In a large mesh a cell stands for several, and shows the most unusual of them.

import { integer, label } from "./format.js";
import { KINDS } from "./health.js";

export const PHASES = ["running", "idle", "starting", "stopped", "dead"];
const MOST_SINGLE = 1024;
const MOST_FOLDED = 640;

export const groupOf = (phase) => (PHASES.includes(phase) ? phase : "starting");

/** The server sends neighbours that are alike as one span. */
export function ranksIn(spans) {
  return spans.flatMap(([origin, rank, length, phase, method, host]) =>
    Array.from({ length }, (_, at) => ({ origin: origin + at, rank: rank + at, phase, method, host })),
  );
}

/** A power of two, so that a cell has whole hosts. */
export const ranksToACell = (ranks) =>
  ranks > MOST_SINGLE ? 2 ** Math.ceil(Math.log2(ranks / MOST_FOLDED)) : 1;

export function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

/** Each has its `ranks`, the one that it `shows`, and that one's `mark`. */
export function cellsOf(ranks, marks) {
  const markOf = ({ origin, phase }) => marks.get(origin) ?? (phase === "dead" ? KINDS.died : undefined);
  const looks = ranks.map((rank) => markOf(rank)?.word ?? rank.phase);
  const counts = tally(looks);
  const usualness = (at) => counts.get(looks[at]) + (markOf(ranks[at]) ? 0 : ranks.length);
  const [size, cells] = [ranksToACell(ranks.length), []];
  for (let start = 0; start < ranks.length; start += size) {
    const some = ranks.slice(start, start + size);
    let best = start;
    for (let at = start; at < start + some.length; at++) if (usualness(at) < usualness(best)) best = at;
    cells.push({ ranks: some, shows: ranks[best], mark: markOf(ranks[best]) });
  }
  return cells;
}

/** For its tooltip. */
export function linesOf(mesh, { ranks, shows, mark }) {
  const { rank, phase, method, host } = shows;
  const lines = [
    `${label(mesh, rank)}${host && ` on ${host}`}`,
    method ? `${phase}, in ${method}()` : phase,
    mark?.word,
  ];
  if (ranks.length === 1) return lines;
  const phases = [...tally(ranks.map((one) => one.phase))].map(([name, many]) => `${integer(many)} ${name}`);
  return [...lines, `Of ranks ${ranks[0].rank} to ${ranks.at(-1).rank}: ${phases.join(", ")}`];
}
