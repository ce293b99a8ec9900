// The tables of pools and of queues.

import { $, element, fill, plain, styled } from "./dom.js";
import { bytes, integer, percent } from "./format.js";

const POOL_COUNTS = "size serving starting leaving running waiting finished keys replaced".split(" ");
const QUEUE_COUNTS = "waiting_puts waiting_takes put taken".split(" ");

const size = (count) =>
  count >= 2 ** 20 ? bytes(count) : count >= 1024 ? `${Math.round(count / 1024)} KiB` : `${count} B`;
const countOf = (value, level = "") => element(`td.number.${value ? level : "quiet"}`, integer(value));
const nameOf = ({ name, condition }) =>
  element("td", name, condition !== "open" && element("span.quiet", ` ${condition}`));

export function showServing({ pools, queues }) {
  showRows($("pools"), pools.map(poolRow));
  showRows($("queues"), queues.map(queueRow));
}

function showRows(section, rows) {
  section.hidden = !rows.length;
  fill(section.querySelector("tbody"), ...rows);
}

function poolRow(pool) {
  const level = pool.condition === "failed" ? "fault" : pool.stuck ? "warning" : "quiet";
  const note = element(`td.${level}`, pool.note);
  note.title = plain(pool.note);
  return element("tr.first", nameOf(pool), ...POOL_COUNTS.map((key) => countOf(pool[key])), note);
}

function queueRow(queue) {
  const share = Math.min(1, Math.max(queue.items / queue.most_items, queue.bytes / queue.most_bytes));
  const against = (used, most) => element("td.number", used, element("span.quiet", ` of ${most}`));
  return element(
    "tr.first",
    nameOf(queue),
    against(integer(queue.items), integer(queue.most_items)),
    against(size(queue.bytes), size(queue.most_bytes)),
    element("td", element("div.meter", styled(element("i"), { width: percent(share) }))),
    ...QUEUE_COUNTS.map((key) => countOf(queue[key])),
    countOf(queue.lost, "fault"),
  );
}
