// What both views show. Text from the server or a user only ever becomes textContent.

const NOTICE_MS = 6000;
const MOST_NOTICES = 3;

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

export function notify(text, tone) {
  const notices = byId("notices");
  const notice = notices.appendChild(document.createElement("li"));
  notice.textContent = text;
  notice.dataset.tone = tone;
  if (notices.children.length > MOST_NOTICES) notices.firstElementChild.remove();
  setTimeout(() => notice.remove(), NOTICE_MS);
}
