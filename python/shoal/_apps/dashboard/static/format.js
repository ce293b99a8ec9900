// Numbers and names, as the page words them.

const digits = (value) => (value >= 99.95 ? value.toFixed(0) : value.toPrecision(3));

export function duration(seconds) {
  const whole = Math.floor(seconds);
  if (seconds <= 0) return "0";
  if (seconds < 0.9995e-3) return `${digits(seconds * 1e6)} µs`;
  if (seconds < 0.9995) return `${digits(seconds * 1e3)} ms`;
  if (seconds < 120) return `${digits(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (seconds < 172800) return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor((whole % 86400) / 3600)} h`;
}

/** A moment of the run, as 1:02:03.4, with enough decimals to tell moments `step` apart. */
export function moment(seconds, step = 1) {
  const decimals = Math.max(0, Math.ceil(-Math.log10(step) - 1e-9));
  const [whole, fraction] = Math.max(0, seconds).toFixed(decimals).split(".");
  const two = (value) => String(Math.floor(value)).padStart(2, "0");
  const minutes =
    whole >= 3600 ? `${Math.floor(whole / 3600)}:${two((whole % 3600) / 60)}` : Math.floor(whole / 60);
  return `${minutes}:${two(whole % 60)}${fraction ? `.${fraction}` : ""}`;
}

export function bytes(size) {
  if (!size) return "0 MiB";
  const power = size >= 2 ** 40 ? 2 : size >= 2 ** 30 ? 1 : 0;
  return `${digits(size / 2 ** (20 + 10 * power))} ${["MiB", "GiB", "TiB"][power]}`;
}

const grouping = new Intl.NumberFormat("en-US");

const significant = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 4 });

/** A logged number, of any size. */
export function figure(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(2).replace(/\.?0*e\+?/, "e");
  return size >= 1000 ? grouping.format(Math.round(value)) : significant.format(value || 0);
}

export const integer = (value) => grouping.format(value);
export const count = (value, noun) => `${integer(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(share * 100)}%`;
export const cores = (used) => `${used.toFixed(used < 10 ? 2 : 0)} cores`;
export const label = (mesh, rank) => (mesh ? `${mesh}[${rank}]` : "driver");

/** Of a method or a bar. */
export function title({ kind, name }) {
  if (kind === "gap") return "too many calls to keep";
  if (kind === "wait") return `wait for ${name || "a result"}`;
  if (kind === "send") return `send ${name}`;
  return kind === "span" || kind === "push" ? name : `${name}()`;
}
