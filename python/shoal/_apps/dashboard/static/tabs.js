// Which part of the page is open. A run that has logged nothing has only its workers.

import { $ } from "./dom.js";

export class Tabs {
  current = "workers";
  #isSettled = false;
  #onChange;

  constructor({ onChange }) {
    this.#onChange = onChange;
    $("tabs").addEventListener("click", ({ target }) => target.dataset.tab && this.open(target.dataset.tab));
  }

  /** Only the first look chooses, so that the page does not change under its reader. */
  setRun(learning) {
    $("tabs").hidden = !learning;
    $("tabs").querySelector("[data-tab=episodes]").hidden = !learning?.has_episodes;
    if (!this.#isSettled) this.#show(learning ? (sessionStorage.getItem("tab") ?? "learning") : "workers");
    this.#isSettled = true;
  }

  open(tab) {
    if (tab === this.current) return;
    sessionStorage.setItem("tab", tab);
    this.#show(tab);
    this.#onChange();
  }

  #show(tab) {
    this.current = document.querySelector("main").dataset.open = tab;
    for (const button of $("tabs").children) button.ariaPressed = button.dataset.tab === tab;
    $("tooltip").hidden = true;
  }
}
