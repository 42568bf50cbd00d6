// The list of a player's kept worlds.

import { byId, count, instantiate, setText } from "./dom.js";

const REFRESH_MS = 20_000; // while playing, for the picture
const UNITS = { day: 86_400, hour: 3600, minute: 60, second: 1 };

export class Shelf {
  #worlds = [];
  #player;
  #actions;
  #cards = new Map(); // by id. They stay, so that a refresh takes no button from under a finger
  #moment; // what the list was last fetched for
  #isFetching = false;
  #isStale = false;

  /** `actions` has `resume(world)` and `remove(world)`. */
  constructor(player, actions) {
    this.#player = player;
    this.#actions = actions;
    player.addEventListener("state", () => this.#follow());
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
    setInterval(() => player.state === "playing" && this.refresh(), REFRESH_MS);
  }

  async refresh() {
    this.#isStale = true;
    if (this.#isFetching || this.#player.server?.right !== "play") return;
    this.#isFetching = true;
    while (this.#isStale) {
      this.#isStale = false;
      this.#worlds = await this.#player.worlds().catch(() => this.#worlds);
    }
    this.#isFetching = false;
    this.#render();
  }

  #follow() {
    const { state, world } = this.#player;
    const moment = `${state} ${world?.session}`;
    if (!["ready", "playing", "paused", "ended"].includes(state) || moment === this.#moment) return;
    this.#moment = moment;
    this.refresh();
  }

  #render() {
    const { server, world, state, models } = this.#player;
    const current = state === "ended" ? undefined : world;
    setText(byId("keeping"), explainKeeping(server, current));
    const cards = this.#worlds.map((kept) => {
      const card = this.#cards.get(kept.id) ?? this.#newCard(kept);
      const title = [models.length > 1 && kept.model, kept.prompt].filter(Boolean).join(": ");
      card.classList.toggle("current", kept.id === current?.id);
      card.querySelector(".picture").style.backgroundImage = kept.picture ? `url("${kept.picture}")` : "";
      card.querySelector(".go").title = title;
      setText(card.querySelector(".when"), kept.id === current?.id ? "Playing now" : when(kept.playedAt));
      setText(card.querySelector(".title"), title);
      return card;
    });
    this.#cards = new Map(cards.map((card) => [card.dataset.id, card]));
    const list = byId("worlds");
    const isSame = cards.length === list.children.length && cards.every((x, at) => list.children[at] === x);
    if (!isSame) list.replaceChildren(...cards);
    byId("shelf").hidden = false;
  }

  #newCard(kept) {
    const card = instantiate("card", kept.id);
    const on = (selector, act) => (card.querySelector(selector).onclick = act);
    const ask = (asks) => (card.querySelector(".question").hidden = !asks);
    on(".go", () => this.#actions.resume(kept));
    on(".delete", () => ask(true));
    on(".keep", () => ask(false));
    on(".confirm", async () => {
      await this.#actions.remove(kept);
      ask(false);
      this.refresh();
    });
    return card;
  }
}

function explainKeeping({ keptWorlds, keptS, knowsPlayer, name }, world) {
  if (!keptWorlds) return "This server keeps no worlds. Yours ends when you leave it.";
  if (world?.isKept === false) return "The server cannot keep this world. It ends when you leave it.";
  if (!knowsPlayer) return "This browser blocks storage, so it will not find these worlds after a reload.";
  const [unit, unitS] = Object.entries(UNITS).find(([, seconds]) => keptS >= seconds) ?? ["second", 1];
  const time = count(Math.floor(keptS / unitS) || 1, unit);
  return (
    `Up to ${keptWorlds} are kept for ${name ? "you" : "this browser"}, each for ${time} after you last play it, ` +
    "and fewer if they are very large. Rewound and untouched ones make room first, then the oldest."
  );
}

function when(date) {
  const isToday = date.toDateString() === new Date().toDateString();
  const time = { hour: "numeric", minute: "2-digit" };
  return date.toLocaleString([], isToday ? time : { month: "short", day: "numeric", ...time });
}
