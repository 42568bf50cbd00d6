// The player's messages. One shows at a time, over the header, where it hides nothing of the game.

import { byId } from "./dom.js";

const GOOD_MS = 6000;
const BUSY_AFTER_MS = 300; // a quicker action needs no word
const SHIELD_MS = 500; // after a dismissal, so that a double tap presses nothing beneath
const MOST_NOTICES = 3;

let notices = []; // the latest is shown

/** Good news goes by itself, and an error when an action succeeds. "wait" stays until it is read. */
export function notify(text, tone, worldId) {
  const notice = Object.assign(create(text, tone), { worldId });
  const stays = (each) => each.text !== text && each.tone !== "good";
  notices = [...notices.filter(stays), notice].slice(-MOST_NOTICES);
  if (tone === "good") setTimeout(() => remove(notice), GOOD_MS);
  render();
}

export function forgetErrors() {
  notices = notices.filter(({ tone }) => tone !== "bad");
  render();
}

/** What was said of one world is not true of the next. */
export function forgetOtherWorlds(id) {
  notices = notices.filter(({ worldId = id }) => worldId === id);
  render();
}

/** Say what is under way, for as long as `work` takes. It gets a function for its progress. */
export async function showBusy(text, work) {
  const notice = create(text, "busy");
  const bar = document.createElement("progress");
  notice.element.lastChild.replaceWith(bar);
  const timer = setTimeout(() => {
    notices.push(notice);
    render();
  }, BUSY_AFTER_MS);
  try {
    return await work((part) => (part < 1 ? (bar.value = part) : bar.removeAttribute("value")));
  } finally {
    clearTimeout(timer);
    remove(notice);
  }
}

function create(text, tone) {
  const make = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });
  const notice = { text, tone, element: make("li") };
  const dismiss = make("button", "×");
  dismiss.setAttribute("aria-label", "Dismiss");
  dismiss.onclick = () => {
    byId("notices").classList.add("shield");
    setTimeout(() => byId("notices").classList.remove("shield"), SHIELD_MS);
    remove(notice);
  };
  notice.element.append(make("span", text), dismiss);
  notice.element.dataset.tone = tone;
  return notice;
}

function remove(notice) {
  notices = notices.filter((each) => each !== notice);
  render();
}

function render() {
  const element = notices[notices.length - 1]?.element ?? null;
  if (byId("notices").firstChild !== element) byId("notices").replaceChildren(...(element ? [element] : []));
}
