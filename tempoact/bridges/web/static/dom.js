// What both views show. Text from the server or a user only ever becomes textContent.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function instantiate(template, id) {
  const element = byId(template).content.firstElementChild.cloneNode(true);
  element.dataset.id = id;
  return element;
}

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
