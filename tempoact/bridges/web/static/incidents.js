// Failures and restarts, from the differences between one status and the next.

import { show } from "./dom.js";
import { notify, withdraw } from "./notices.js";

export class Incidents {
  #last;
  #failed = new Map(); // by worker, until it is over: what is said of it

  /** Return whether this status is from another hub than the last. */
  note(status) {
    const [last, started] = [this.#last, clockTime(1000 * status.started_at)];
    const hasRestarted = Boolean(last) && last.started_at !== status.started_at;
    this.#last = status;
    show({ started });
    if (hasRestarted) {
      for (const id of this.#failed.keys()) withdraw(`worker ${id}`);
      this.#failed.clear();
      notify(`The server restarted at ${started}, so its counts begin again.`, "wait", { topic: "restart" });
    } else if (last && status.counters.worker_failures > (last.counters.worker_failures ?? 0)) {
      this.#findFailures(last.workers, status.workers);
    }
    this.#findEnds(status);
    return hasRestarted;
  }

  #findFailures(before, workers) {
    for (const was of before) {
      const now = workers.find((worker) => worker.id === was.id);
      const isSame = now?.incarnation === was.incarnation && now.pid === was.pid;
      if (was.state === "down" || (isSame && now.state !== "down")) continue;
      const event = `${was.id} failed at ${clockTime(Date.now())}`;
      const text = `Worker ${event}`;
      this.#failed.set(was.id, text);
      notify(now?.failure ? `${text}: ${now.failure}.` : `${text}.`, "bad", { topic: `worker ${was.id}` });
      show({ "last-failure": event });
    }
  }

  /** One that had joined from elsewhere may never return, so it is enough that nobody waits. */
  #findEnds({ workers, sessions }) {
    const isRecovering = sessions.some((session) => session.state === "recovering");
    for (const [id, text] of this.#failed) {
      const state = workers.find((worker) => worker.id === id)?.state;
      if (state ? state === "down" || state === "loading" : isRecovering) continue;
      this.#failed.delete(id);
      notify(`${text}, and ${state ? "is back" : "is gone"}.`, "good", { topic: `worker ${id}` });
    }
  }
}

function clockTime(unixMs) {
  const time = new Date(unixMs);
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday ? time.toLocaleTimeString() : time.toLocaleString();
}
