// One episode, turn by turn. What a model or a tool wrote is only ever text.

import { $, element, fill, isStale } from "./dom.js";
import { count, duration, figure } from "./format.js";

const MOST_MARKS = 200; // in one text

export function versionsOf(versions = []) {
  const [first, last] = [versions[0], versions.at(-1)];
  return versions.length > 0 && (first === last ? `version ${first}` : `versions ${first} to ${last}`);
}

export function showTranscript(episode, find = "") {
  const node = $("transcript");
  if (!isStale(node, [episode?.id, episode?.is_undone, find])) return;
  node.scrollTop = 0;
  if (!episode) return fill(node, element("p.quiet", "No episode matches."));

  const { messages, reward, ending, details } = episode;
  const { error, ...rest } = details;
  const facts = Object.entries({ reward, ending, ...rest }).flatMap(flattened);
  // What comes before the question is the same in every episode.
  const first = messages.findIndex(isSampled);
  const opening = messages.slice(0, Math.max(0, first - 1));
  const earlier = element(
    "details",
    element("summary", `${count(opening.length, "earlier message")} of the prompt`),
    ...opening.map((message) => messageOf(message, find)),
  );
  earlier.open = Boolean(earlier.querySelector("mark"));
  let turn = 0;
  node.replaceChildren(
    ...[
      element("dl", ...facts.map(([name, text]) => element("div", element("dt", name), element("dd", text)))),
      episode.is_undone && element("p.notice.warning", "The run went back, and undid this step."),
      error && element("p.notice.fault", typeof error === "object" ? JSON.stringify(error) : error),
      opening.length > 0 && earlier,
      ...messages.slice(opening.length).map((message) => {
        const isTurn = first < 0 ? message.role === "assistant" : isSampled(message);
        return messageOf(message, find, isTurn && ++turn);
      }),
    ].filter(Boolean),
  );
}

const isSampled = (message) => "versions" in message || "tokens" in message;

function flattened([name, value]) {
  if (value === null) return [];
  if (typeof value === "object")
    return Object.entries(value).flatMap(([key, inner]) => flattened([`${name}/${key}`, inner]));
  if (typeof value !== "number") return [[name, String(value)]];
  return [[name, name === "seconds" ? duration(value) : figure(value)]];
}

function messageOf(message, find, turn) {
  const { role, name, content, reasoning, tool_calls: calls = [], tokens } = message;
  const size = tokens >= 0 && count(tokens, "token");
  const about = [turn && `turn ${turn}`, name, size, versionsOf(message.versions)];
  return element(
    `article.message${turn ? ".sampled" : role === "tool" ? ".result" : ""}`,
    element("h3", role, element("span.quiet", about.filter(Boolean).join(" · "))),
    reasoning && element("pre.reasoning", ...marked(reasoning, find)),
    content ? element("pre", ...marked(content, find)) : !calls.length && element("p.quiet", "No text"),
    ...calls.map(({ name: tool, arguments: given }) =>
      element("pre.tool-call", element("b", ...marked(tool, find)), " ", ...marked(given, find)),
    ),
  );
}

function marked(text, find) {
  if (!find) return [text];
  const parts = text.split(new RegExp(`(${find.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i"));
  const some = parts.slice(0, 2 * MOST_MARKS).map((part, at) => (at % 2 ? element("mark", part) : part));
  return [...some, parts.slice(2 * MOST_MARKS).join("")];
}
