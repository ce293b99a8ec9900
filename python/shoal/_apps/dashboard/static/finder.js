// The box that goes to a rank by its name or its host's.

import { $ } from "./dom.js";
import { label } from "./format.js";

const FEWEST_WORKERS = 25;

let meshes = [];

export function showFinder(overview) {
  meshes = overview.meshes.slice(1);
  $("finder").hidden = overview.workers < FEWEST_WORKERS;
}

/** A bare number is a rank of the first mesh that has it. */
function originOf(text) {
  const names = [(name, { rank }) => label(name, rank), (_, { rank }) => `${rank}`, (_, { host }) => host];
  for (const nameOf of names) {
    for (const { name, ranks } of meshes) {
      const found = ranks.find((rank) => nameOf(name, rank) === text);
      if (found) return found.origin;
    }
  }
}

export function listenToFinder(select) {
  const box = $("finder");
  box.addEventListener("input", () => box.setCustomValidity(""));
  box.addEventListener("keydown", ({ key }) => {
    if (key !== "Enter" || !box.value.trim()) return;
    const origin = originOf(box.value.trim());
    if (origin !== undefined) return select(origin);
    box.setCustomValidity("There is no such rank or host. Write a rank as 12 or as trainer[12].");
    box.reportValidity();
  });
}
