// Messages as they arrive. However fast that is, only the newest are parsed and drawn.

import { parseMessage, stream } from "../api.js";
import { fill, h } from "../dom.js";
import { count, plural } from "../format.js";
import { abridge, messageColumns } from "../message.js";
import { go, topicHref } from "../route.js";
import { badge, card, empty, field, form, integerField, problem, row, table } from "../widgets.js";

const MAX_ROWS = 100;
const DRAW_INTERVAL_MS = 250;

class Tail {
  #columns;
  #table;
  #state = h("span", { role: "status" }, badge("connecting"));
  #counts = h("span");
  #problem = h("div");
  #waiting = empty(
    "Waiting for messages",
    "Those that are appended from now on appear here, newest first.",
  );
  #pause = h(
    "button",
    { type: "button", id: "pause", hidden: true, click: () => this.#togglePause() },
    "Pause",
  );
  #isPaused = false;
  #received = 0;
  /** How many had been received when rows were last drawn. */
  #drawn = 0;
  /** The newest lines that are not parsed yet, and the newest messages that are not drawn yet. */
  #lines = [];
  #messages = [];

  constructor(topic) {
    this.#columns = messageColumns(topic, "key", "value", "queue", "offset", "time");
    this.#table = table(this.#columns, []);
    this.#table.hidden = true;
    const bar = { caption: [this.#state, this.#counts], controls: this.#pause };
    this.elements = [this.#problem, card(bar, this.#table, this.#waiting)];
  }

  /** It goes on reading during a pause, so that it resumes at the present. */
  async follow(opening) {
    const timer = setInterval(() => this.#draw(), DRAW_INTERVAL_MS);
    try {
      const batches = await opening;
      this.#pause.hidden = false;
      fill(this.#state, badge("live", "good"));
      for await (const lines of batches) {
        this.#received += lines.length;
        this.#lines = this.#lines.concat(lines).slice(-MAX_ROWS);
      }
    } catch (error) {
      // The view was left, but stays on the screen until the next one is read.
      if (error.cause?.name === "AbortError") return;
      fill(this.#problem, problem(error.message));
    } finally {
      clearInterval(timer);
    }
    this.#draw();
    fill(this.#state, badge("stopped", "bad"));
    this.#pause.hidden = true;
    this.#waiting.hidden = true;
  }

  #togglePause() {
    this.#isPaused = !this.#isPaused;
    fill(this.#pause, this.#isPaused ? "Resume" : "Pause");
    fill(this.#state, this.#isPaused ? badge("paused", "warn") : badge("live", "good"));
    this.#draw();
  }

  #draw() {
    const parsed = this.#lines.splice(0).map((line) => abridge(parseMessage(line)));
    this.#messages = this.#messages.concat(parsed).slice(-MAX_ROWS);
    if (!this.#isPaused && this.#messages.length > 0) {
      const [body] = this.#table.tBodies;
      body.prepend(
        ...this.#messages
          .splice(0)
          .reverse()
          .map((it) => row(this.#columns, it)),
      );
      while (body.rows.length > MAX_ROWS) body.lastChild.remove();
      this.#drawn = this.#received;
      this.#table.hidden = false;
      this.#waiting.hidden = true;
    }
    const held = this.#received - this.#drawn;
    fill(
      this.#counts,
      `${plural(this.#received, "message")} received`,
      held > 0 && `, ${count(held)} since the pause`,
      held === 0 && this.#received > MAX_ROWS && `, the newest ${MAX_ROWS} shown`,
    );
  }
}

export async function tailPage(route, topic) {
  const only = { queue: route.text("queue"), tag: route.text("tag") };
  const tail = new Tail(topic);
  tail.follow(
    stream(`${topic.path}/consume`, { ...only, from: "latest", follow: true }, route.signal),
  );
  const filter = form(
    (values) => go(topicHref(topic.name, "tail", values)),
    integerField("Queue", { name: "queue", value: only.queue, placeholder: "all" }),
    field("Tag", { name: "tag", value: only.tag, placeholder: "any", class: "long" }),
    h("button", { id: "submit" }, "Restart"),
  );
  return [filter, tail.elements];
}
