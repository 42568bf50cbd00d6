// What the server's view says of a tapped session, beside it, and the moves that it can make.

import { byId, count, make, show } from "./dom.js";

const GAP_PX = 8;

/**
 * It stays open and in place after a move, with its buttons disabled, so that the second tap of a
 * double tap lands on nothing.
 */
export class Details {
  #dialog = byId("details");
  #migrate;
  #id;
  #move; // once one is asked for: { worker, outcome }

  constructor(migrate) {
    this.#migrate = migrate;
    this.#dialog.addEventListener("click", ({ target }) => {
      if (target === this.#dialog) this.#dialog.close(); // it was on the backdrop
    });
  }

  open(session, tile) {
    [this.#id, this.#move] = [session.id, undefined];
    this.#dialog.showModal();
    this.update([session]);
    const [near, own] = [tile.getBoundingClientRect(), this.#dialog.getBoundingClientRect()];
    const { clientWidth, clientHeight } = document.documentElement;
    const fitsBelow = near.bottom + own.height + 2 * GAP_PX <= clientHeight;
    const top = Math.max(GAP_PX, fitsBelow ? near.bottom + GAP_PX : near.top - GAP_PX - own.height);
    const left = Math.max(GAP_PX, Math.min(near.left, clientWidth - own.width - GAP_PX));
    Object.assign(this.#dialog.style, { top: `${top}px`, left: `${left}px` });
  }

  update(sessions) {
    if (!this.#dialog.open) return;
    const session = sessions.find((each) => each.id === this.#id);
    if (!this.#move) this.#offer(session?.may_move_to ?? []);
    if (!session) return show({ "details-news": "This session has ended." });
    const { id, label, modelName, worker, state, next_index } = session;
    if (this.#move && worker === this.#move.worker) this.#move.outcome = `Moved to ${worker}.`;
    const place = worker ? `${state} on ${worker}` : state;
    const progress = `It is ${place}, after ${count(next_index, "chunk")}.`;
    show({
      "details-title": label || "Session",
      "details-facts": `${id} · ${modelName}`,
      "details-news": this.#move?.outcome ?? `${progress} ${whyNoMove(session)}`,
    });
  }

  /** Return whether the failure was that of the move that is shown. */
  fail(text) {
    if (!(this.#dialog.open && this.#move)) return false;
    show({ "details-news": (this.#move.outcome = text) });
    return true;
  }

  #offer(workers) {
    const offered = [...byId("moves").children].map((button) => !button.disabled && button.value);
    if (JSON.stringify(offered) === JSON.stringify(workers)) return; // so that a tap survives
    const buttons = workers.map((worker) =>
      make("button", {
        type: "button",
        className: "primary",
        value: worker,
        textContent: `Move to ${worker}`,
        onclick: () => this.#start(worker),
      }),
    );
    byId("moves").replaceChildren(...buttons);
  }

  #start(worker) {
    for (const button of byId("moves").children) button.disabled = true;
    this.#move = { worker, outcome: `Moving to ${worker}…` };
    show({ "details-news": this.#move.outcome });
    this.#migrate(this.#id, worker);
  }
}

function whyNoMove({ may_move_to, state, modelName }) {
  if (!may_move_to) return "Only an operator can move it.";
  if (may_move_to.length) return "";
  if (!["active", "idle", "suspended"].includes(state)) return "It cannot move yet.";
  return `No other worker of ${modelName} can take it now.`;
}
