// The selected rank's details and log.

import { $, element, fill, isStale } from "./dom.js";
import { bytes, cores, duration, label, moment, percent } from "./format.js";

const shownOrigins = new Map();

export function showRank(rank, mark, hasOutput) {
  const { origin, phase, seconds, age } = rank;
  const isThere = !["stopped", "dead"].includes(phase);
  const facts = {
    Busy: origin > 0 && age > 0 && percent(Math.min(1, rank.busy_seconds / age)),
    CPU: isThere && age > 0 && cores(rank.recent_cores),
    "CPU time": rank.cpu_seconds && duration(rank.cpu_seconds),
    Memory: isThere && rank.resident_bytes && bytes(rank.resident_bytes),
    "Peak memory": rank.peak_bytes && bytes(rank.peak_bytes),
    Threads: isThere && rank.thread_count,
    Process: rank.pid,
    Host: rank.host && `${rank.host}${rank.behind ? ` (behind ${rank.behind})` : rank.is_silent ? " (silent)" : ""}`,
    Restarts: rank.restarts,
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  fill(
    $("details"),
    element(
      "div.heading",
      element("h2", label(rank.mesh, rank.rank)),
      mark && element("span.quiet", `${mark.sign} ${mark.word}`),
      element("span.quiet", origin && isThere ? `${phase} for ${duration(seconds)}` : phase),
    ),
    rank.detail && element("p", rank.detail),
    element(
      "dl",
      ...known.map(([name, value]) => element("div", element("dt", name), element("dd.clip", value))),
    ),
  );
  showLog($("log"), origin, rank.log, origin > 0 || hasOutput);
}

export function showLog(log, origin, lines, isKept = true) {
  if (!isStale(log, [origin, lines])) return;
  const follows =
    origin !== shownOrigins.get(log) || log.scrollHeight - log.scrollTop - log.clientHeight < 20;
  shownOrigins.set(log, origin);
  const none = isKept
    ? "It has written nothing."
    : "The driver's output is in its terminal, and here too with shoal.start(keep_output=True).";
  fill(log, ...lines.map(lineOf), !lines.length && element("p.quiet", none));
  if (follows) log.scrollTop = log.scrollHeight;
}

function lineOf([time, stream, text]) {
  return element(`div.${stream}`, element("time", moment(time, 0.1)), element("span", text));
}
