// Which role holds the steps up, with a bar of where a step's time goes.

import { $, element, fill, styled } from "./dom.js";
import { percent } from "./format.js";

const ROLES = ["trainers", "samplers", "tools", "rewards", "pushes"];

const quoted = (word) => (/^\w[\w.-]*$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export function showBottleneck({ id, condition, learning }) {
  const found = learning?.bottleneck;
  $("bottleneck").hidden = !found;
  if (!found) return;
  const { text, advice, seconds, pool, size } = found;
  const command = size && condition === "running" && `shoal resize ${id} ${quoted(pool)} ${size}`;
  const roles = ROLES.filter((role) => role in seconds);
  const share = (role) => seconds[role] / roles.reduce((sum, other) => sum + seconds[other], 0);
  const key = (role, flex = "none") =>
    styled(element("i.key"), { background: `var(--curve-${ROLES.indexOf(role)})`, flex });
  fill(
    $("bottleneck"),
    element("b", "Bottleneck"),
    element("div", element("div", text), element("div", advice, " ", command && element("code", command))),
    element(
      "figure",
      element("div.parts", ...roles.map((role) => key(role, `${100 * share(role)} 1 0`))),
      element(
        "div.legend",
        ...roles.map((role) => element("span", key(role), `${role} ${percent(share(role))}`)),
      ),
    ),
  );
}
