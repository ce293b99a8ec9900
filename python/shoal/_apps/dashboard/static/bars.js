// The fetched rows of the timeline. An outdated row is still drawn, until its successor comes.

const SHARE = 0.004; // of a core, for keeping them up to date

export class Bars {
  steps = []; // when each was logged, its number, and whether the run had gone back
  #rows = new Map();
  #fresh = new Set();
  #view; // which the fresh ones are of
  #cost = 0;
  #fetchedAt = 0;

  /** How long they are kept: with very many calls, longer than the rest of the page. */
  get seconds() {
    return this.#cost / SHARE;
  }

  get isDue() {
    return Date.now() - this.#fetchedAt >= 1000 * this.seconds;
  }

  of(origin) {
    return this.#rows.get(origin);
  }

  expire() {
    this.#fresh.clear();
    this.#cost = 0;
  }

  /** Which of these ranks must be fetched. The rows of all others are dropped. */
  lacking(origins, view) {
    if (JSON.stringify(view) !== this.#view) this.expire();
    this.#view = JSON.stringify(view);
    for (const origin of this.#rows.keys()) {
      if (origins.includes(origin)) continue;
      this.#rows.delete(origin);
      this.#fresh.delete(origin);
    }
    return origins.filter((origin) => !this.#fresh.has(origin));
  }

  /** The answer about what was last lacking. */
  take({ rows, steps, cost }) {
    this.steps = steps;
    for (const [origin, row] of Object.entries(rows)) {
      this.#rows.set(Number(origin), row);
      this.#fresh.add(Number(origin));
    }
    this.#cost += cost;
    this.#fetchedAt = Date.now();
  }
}
