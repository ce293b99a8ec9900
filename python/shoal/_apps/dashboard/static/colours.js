// A method has one colour, in the timeline and in the table, for as long as the page is open.

const SERIES = 8;
const given = new Map();

/** The name of a variable in theme.css. */
export function colourOf({ kind, name }) {
  const fixed = {
    push: "--push",
    wait: "--idle",
    gap: "--idle",
    send: "--moving",
    constructor: "--series-6",
  };
  if (Object.hasOwn(fixed, kind)) return fixed[kind];
  if (!given.has(name)) given.set(name, `--series-${given.size % SERIES}`);
  return given.get(name);
}
