// What both views show. Text from the server or a user only ever becomes textContent.

const NOTICE_MS = 6000;
const MOST_NOTICES = 3;

// They stay in the fragment, which reaches no server's log.
const fragment = new URLSearchParams(location.hash.slice(1));
export const credentials = { token: fragment.get("token") ?? "", ticket: fragment.get("ticket") ?? "" };
for (const anchor of document.querySelectorAll("nav a[href]")) anchor.hash = location.hash;
addEventListener("hashchange", () => location.reload());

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

/** Good news goes by itself. Anything else stays until it is dismissed, as its reader may be away. */
export function notify(text, tone) {
  const notices = byId("notices");
  const notice = document.createElement("li");
  const dismiss = Object.assign(document.createElement("button"), { textContent: "×" });
  dismiss.ariaLabel = "Dismiss";
  dismiss.onclick = () => notice.remove();
  notice.append(text, dismiss);
  notice.dataset.tone = tone;
  [...notices.children].find((each) => each.firstChild.data === text)?.remove();
  notices.append(notice);
  if (notices.children.length > MOST_NOTICES) {
    (notices.querySelector("[data-tone=good]") ?? notices.firstElementChild).remove();
  }
  if (tone === "good") setTimeout(() => notice.remove(), NOTICE_MS);
}
