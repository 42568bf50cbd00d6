// What both views show. Text from the server or a user only ever becomes textContent.

const NOTICE_MS = 6000;
const MOST_NOTICES = 3;
const TOKEN_KEY = `tempoact token ${new URL(".", location.href).pathname}`;

// They come in the fragment, which reaches no server's log.
const fragment = new URLSearchParams(location.hash.slice(1));
export const credentials = {
  token: fragment.get("token") ?? withStorage((storage) => storage.getItem(TOKEN_KEY)) ?? "",
  ticket: fragment.get("ticket") ?? "",
};
addEventListener("hashchange", () => location.reload());
linkViews();

/** Move a token from the address, which people share, to this tab and those that it opens. */
export function keepToken(token) {
  credentials.token = token;
  withStorage((storage) => storage.setItem(TOKEN_KEY, token));
  history.replaceState(null, "", location.pathname + location.search);
  linkViews();
}

function linkViews() {
  for (const anchor of document.querySelectorAll("nav a[href]")) {
    anchor.hash = location.hash;
    if (!location.hash && credentials.token) anchor.rel = "opener"; // which copies the storage
  }
}

function withStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return undefined; // it is blocked
  }
}

export const byId = (id) => document.getElementById(id);

export function setText(element, value) {
  if (element.textContent !== String(value)) element.textContent = value;
}

export function show(texts) {
  for (const [id, value] of Object.entries(texts)) setText(byId(id), value);
}

export function showState(state, tone) {
  document.body.dataset.state = state;
  byId("state").dataset.tone = tone;
  show({ state });
}

export function count(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

export function withdraw(topic) {
  [...byId("notices").children].find((each) => each.dataset.topic === topic)?.remove();
}

/** Good news goes by itself. Anything else stays until it is dismissed, as its reader may be away. */
export function notify(text, tone, topic = text) {
  const notices = byId("notices");
  const notice = document.createElement("li");
  const dismiss = Object.assign(document.createElement("button"), { textContent: "×" });
  dismiss.ariaLabel = "Dismiss";
  dismiss.onclick = () => notice.remove();
  notice.append(text, dismiss);
  Object.assign(notice.dataset, { tone, topic });
  withdraw(topic);
  notices.append(notice);
  if (notices.children.length > MOST_NOTICES) {
    (notices.querySelector("[data-tone=good]") ?? notices.firstElementChild).remove();
  }
  if (tone === "good") setTimeout(() => notice.remove(), NOTICE_MS);
}
