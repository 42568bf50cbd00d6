// What the caller is told: sentences for the player, and the bridge's messages under public names.

export const MESSAGES = {
  connecting: "Connecting…",
  loading: "The server is loading its model…",
  ready: "No world is open.",
  opening: "Opening the world…",
  queued: "The server is full. You are in the queue, and start when a place is free.",
  full: "The server is full. Stay here, and you start when a place is free.",
  playing: "",
  paused: "Paused.",
  away: "The player is away. The world goes on here when they come back.",
  stalled: "Waiting for the next picture…",
  reconnecting: "The connection was lost. Reconnecting…",
};
export const MOVES = {
  handoff: (from, to) => `Moved from ${from} to ${to}, state and all.`,
  replay: (from, to) => `Lost on ${from}, and rebuilt exactly on ${to}.`,
  rebuilt: (_, to) => `Rebuilt on ${to} from its latest moments, so details may differ.`,
  snapshot: (from, to) => `Lost on ${from}, and restored on ${to} from a moment ago.`,
  reopen: (from, to) => `Lost on ${from}, and begun again on ${to}.`,
};
export const RETURNS = {
  rebuilt: "Your world was rebuilt from its latest moments, so details may differ.",
  snapshot: "Your world is back, as it was a moment before you left.",
  reopen: "Your world could not be kept as it was, so it has begun again.",
};

export function sentence(text) {
  return `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
}

export function describeLoss({ code, message }, wasQueued) {
  if (code !== "unknown_session") return `Your last world did not open (${message})`;
  return wasQueued ? "Your world lost its place in the queue" : "The server no longer had your last world";
}

export function describeServer(welcome, isBrowserKnown) {
  const { name, right, fields, prompt, controls } = welcome;
  return {
    name,
    right,
    controls,
    takesPrompt: fields.includes("prompt"),
    takesImage: fields.includes("image"),
    needsImage: welcome.required_fields.includes("image"),
    examplePrompt: prompt,
    maxPromptCharacters: welcome.max_prompt_characters,
    makesClips: welcome.makes_clips,
    needsTickets: welcome.needs_tickets,
    isDemo: welcome.is_demo,
    records: welcome.records,
    keptWorlds: welcome.kept_worlds,
    keptS: welcome.kept_s,
    knowsPlayer: Boolean(name) || isBrowserKnown,
  };
}

export function describeWorld({ key, kept, session, worker, epoch, rate, name, watch, prompt }) {
  const about = { id: key || undefined, isKept: kept, watchId: watch, prompt: prompt ?? undefined };
  return { session, worker, epoch, rate, name, ...about };
}

export function describeKept({ id, model, prompt, played_at, expires_at, picture }) {
  return {
    id,
    model,
    prompt: prompt ?? undefined,
    playedAt: new Date(1000 * played_at),
    expiresAt: new Date(1000 * expires_at),
    picture: picture ? `data:image/jpeg;base64,${picture}` : undefined,
  };
}
