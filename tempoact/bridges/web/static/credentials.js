// The token or the ticket. They come in the address's fragment, which reaches no server's log.

import { Memory } from "./client/memory.js";

const keptToken = new Memory(`tempoact token ${new URL(".", location.href).pathname}`);
const fragment = new URLSearchParams(location.hash.slice(1));

export const credentials = { token: fragment.get("token") ?? keptToken.value, ticket: fragment.get("ticket") ?? "" };
addEventListener("hashchange", () => location.reload());
linkViews();

/** Move a token from the address, which people share, to this tab and those that it opens. */
export function keepToken(token) {
  credentials.token = keptToken.value = token;
  history.replaceState(null, "", location.pathname + location.search);
  linkViews();
}

function linkViews() {
  for (const anchor of document.querySelectorAll("nav a[href]")) {
    anchor.hash = location.hash;
    if (!location.hash && credentials.token) anchor.rel = "opener"; // which copies the storage
  }
}
