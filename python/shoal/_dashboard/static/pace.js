// How long to wait between refreshes, for an open page to stay within its share of a core.

const SHARE = 0.015;
const SHORTEST_SECONDS = 2;
// A page can time only its own thread. These stand for the browser's other processes.
const BROWSER_FACTOR = 3;
const REQUEST_SECONDS = 0.015;

const costs = [];

export function noteCost(serverSeconds, pageSeconds) {
  costs.push(serverSeconds + BROWSER_FACTOR * pageSeconds + REQUEST_SECONDS);
  if (costs.length > 3) costs.shift();
}

/** By the median of the latest refreshes, so that one slow one does not leave the page stale. */
export function interval() {
  const typical = [...costs].sort((a, b) => a - b)[Math.floor((costs.length - 1) / 2)] ?? 0;
  return Math.max(SHORTEST_SECONDS, Math.ceil(typical / SHARE));
}
