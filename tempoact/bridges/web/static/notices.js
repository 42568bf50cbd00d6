// Both views' messages. The player's style shows only the latest, where it hides nothing of the game.

import { byId, make } from "./dom.js";

const GOOD_MS = 6000;
const BUSY_AFTER_MS = 300; // a quicker action needs no word
const SHIELD_MS = 500; // after a dismissal, so that a double tap presses nothing beneath
const MOST_NOTICES = 3;

const list = byId("notices");

/** Good news goes by itself. Anything else stays until it is dismissed, as its reader may be away. */
export function notify(text, tone, { topic = text, worldId = "" } = {}) {
  const dismiss = make("button", { textContent: "×", ariaLabel: "Dismiss" });
  const notice = create(text, dismiss, { tone, topic, worldId });
  dismiss.onclick = () => {
    list.classList.add("shield");
    setTimeout(() => list.classList.remove("shield"), SHIELD_MS);
    notice.remove();
  };
  withdraw(topic);
  list.append(notice);
  if (list.children.length > MOST_NOTICES) (list.querySelector("[data-tone=good]") ?? list.firstChild).remove();
  if (tone === "good") setTimeout(() => notice.remove(), GOOD_MS);
}

export const withdraw = (topic) => forget((each) => each.topic === topic);

export const forgetOutcomes = () => forget(({ tone }) => tone === "good" || tone === "bad");

/** What was said of one world is not true of the next. */
export const forgetOtherWorlds = (id) => forget(({ worldId }) => worldId && worldId !== id);

/** Say what is under way, for as long as `work` takes. It gets a function for its progress. */
export async function showBusy(text, work) {
  const bar = make("progress");
  const notice = create(text, bar, { tone: "busy" });
  const timer = setTimeout(() => list.append(notice), BUSY_AFTER_MS);
  try {
    return await work((part) => (part < 1 ? (bar.value = part) : bar.removeAttribute("value")));
  } finally {
    clearTimeout(timer);
    notice.remove();
  }
}

function create(textContent, control, about) {
  const notice = make("li", {}, make("span", { textContent }), control);
  Object.assign(notice.dataset, about);
  return notice;
}

function forget(isOutdated) {
  for (const notice of [...list.children]) if (isOutdated(notice.dataset)) notice.remove();
}
