// Says whether the run is live, stopped or done, and follows the file as the trainer rewrites it.
//
// The trainer renews the file's heartbeat every five seconds, however long a step takes. A killed
// trainer cannot say that it has stopped, so a heartbeat that stands still says it instead.

const REREAD_MS = 4000;
const SILENCE_MS = 60_000;
const ANSWER_MS = 15_000;

const clock = (ms) => new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

class Liveness {
  pill = el("span.state", { role: "status" });
  banner = el("p.card.banner", { hidden: true });

  /** `onData` takes the data of each newer version of the file. */
  constructor(data, onData) {
    const { heartbeat, written } = document.documentElement.dataset;
    Object.assign(this, { data, onData, written, heartbeat: Number(heartbeat) });
    // Later heartbeats are timed by this machine's clock, since the trainer's may differ.
    this.silentMs = Date.now() - this.heartbeat;
    this.readAt = Date.now();
    this.show();
    this.rereadLater();
  }

  rereadLater() {
    if (this.data.follows) setTimeout(() => this.reread(), REREAD_MS);
  }

  async reread() {
    const answer = await this.readFile();
    this.isUnreadable = answer === null;
    if (answer) {
      const hasBeaten = answer.heartbeat !== this.heartbeat;
      const waited = Date.now() - this.readAt;
      // After a long wait, as when the laptop slept, a new heartbeat may itself be old.
      const age = waited > SILENCE_MS ? Date.now() - answer.heartbeat : 0;
      this.silentMs = hasBeaten ? age : this.silentMs + waited;
      Object.assign(this, { readAt: Date.now(), heartbeat: answer.heartbeat });
      if (answer.json) {
        // `vigor report` may have replaced a stopped run's file, and the run may yet resume.
        const data = JSON.parse(answer.json);
        this.data = { ...data, follows: data.runs[0].state !== "done" };
        this.written = answer.written;
        this.onData(this.data);
      }
    }
    this.show();
    this.rereadLater();
  }

  /** What reread.js answers from a hidden frame, or null if the file cannot be loaded. */
  readFile() {
    const address = new URL(location.href);
    address.hash = "";
    address.searchParams.set("reread", Date.now());
    const frame = el("iframe", { hidden: true, name: `reread ${this.written}`, src: address });
    return new Promise((resolve) => {
      const finish = (answer) => {
        clearTimeout(timeout);
        removeEventListener("message", listen);
        frame.remove();
        resolve(answer);
      };
      const listen = (event) => event.source === frame.contentWindow && finish(event.data);
      const timeout = setTimeout(finish, ANSWER_MS, null);
      addEventListener("message", listen);
      document.body.append(frame);
    });
  }

  /** `[kind, label, explanation]`. */
  get state() {
    const { runs, follows } = this.data;
    const [{ state, error }, time] = [runs[0], clock(this.heartbeat)];
    if (runs.length > 1) return ["snapshot", `As of ${time}`];
    if (state === "done") return ["done", "Done"];
    if (state === "stopped") return ["stopped", "Stopped", error && `The run stopped: ${error}`];
    if (!follows) return ["snapshot", `Live as of ${time}`];
    if (this.isUnreadable) {
      const why = `This page cannot read its file again, and shows the run as of ${time}.`;
      return ["snapshot", "Not refreshing", `${why} Try reloading it.`];
    }
    if (this.silentMs < SILENCE_MS) return ["live", "Live"];
    const why = `The trainer last touched this file on ${time}.`;
    return ["stopped", "Stopped", `${why} It has been killed, or this file is a copy.`];
  }

  show() {
    const [kind, label, explanation] = this.state;
    this.pill.className = `state ${kind}`;
    if (this.pill.textContent !== label) this.pill.textContent = label;
    if (this.banner.textContent !== explanation) this.banner.textContent = explanation || "";
    this.banner.hidden = !explanation;
    const names = this.data.runs.map((run) => run.name).join(", ");
    document.title = `${kind === "snapshot" ? "" : `${label}: `}${names} · vigor-rl`;
  }
}
