// How long to wait between refreshes, for an open page to stay within its share of a core.

const SHARE = 0.013; // bars.js has a share of its own
const WORKERS_TO_A_SHARE = 1000; // or a large run's findings would be minutes old
const SHORTEST_SECONDS = 2;
// The server and the page can time only their own threads. These add the agent and the rest of the browser.
const SERVER_FACTOR = 1.5;
const BROWSER_FACTOR = 2;
const FIXED_SECONDS = 0.03;

const costs = [];

export function noteCost(serverSeconds, pageSeconds) {
  costs.push(SERVER_FACTOR * serverSeconds + BROWSER_FACTOR * pageSeconds + FIXED_SECONDS);
  if (costs.length > 3) costs.shift();
}

/** By the cheapest of the latest refreshes, since the page's clock also counts its waits for a core. */
export function interval(workers) {
  const share = SHARE * Math.max(1, workers / WORKERS_TO_A_SHARE);
  return Math.max(SHORTEST_SECONDS, costs.length && Math.ceil(Math.min(...costs) / share));
}
