// What the page's address asks for, and the list of models, which changes the address.

import { Memory } from "./client/memory.js";
import { byId } from "./dom.js";

const lastModel = new Memory(`tempoact model ${location.pathname}`, "localStorage");

export const query = new URLSearchParams(location.search);

/** The address's, or else the one that this browser had last. */
export function wantedModel() {
  return query.get("model") ?? (lastModel.value || undefined);
}

export function offerModels({ model, models }) {
  const [list, isOffered] = [byId("model"), models.includes(model)];
  if (!models.length || list.length) return;
  list.replaceChildren(...models.map((name) => new Option(name, name)));
  list.value = model;
  list.onchange = () => goTo({ model: list.value });
  byId("model-field").hidden = models.length === 1 && isOffered;
  if (isOffered) {
    if (models.length > 1) lastModel.value = model;
  } else if (!query.has("model")) {
    lastModel.value = ""; // the server no longer has it
    goTo([...query, ["model", models[0]]]);
  }
}

export function goTo(parameters) {
  location.search = new URLSearchParams(parameters);
}

/** So that a reload returns to the world, and does not begin it again. */
export function dropFromAddress(parameter) {
  const url = new URL(location.href);
  for (const each of [query, url.searchParams]) each.delete(parameter);
  history.replaceState(null, "", url);
}
