import { $, add } from "./dom.js";
import { request } from "./server.js";
import { CHAT_STATES } from "./words.js";

const PAGE = 50;
const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

/** Owns the list of conversations. Its entries are plain links, so each gets a page of its own. */
export class ChatList {
  #current;
  #limit = PAGE;
  #drawn = "";
  #timer;

  constructor(current) {
    this.#current = current;
    $("menu").onclick = () => ($("menu").ariaExpanded = $("menu").ariaExpanded === "false");
    $("more").onclick = () => {
      $("chats").lastChild.firstChild.focus(); // The older chats come next, and this button may go.
      this.#limit += PAGE;
      this.refreshIn(0);
    };
    document.addEventListener("visibilitychange", () => this.refreshIn(0));
    this.refreshIn(0);
  }

  refreshIn(milliseconds) {
    clearTimeout(this.#timer);
    if (!document.hidden) this.#timer = setTimeout(() => this.#refresh(), milliseconds);
  }

  async #refresh() {
    this.refreshIn(5000); // No stream tells us of the other conversations.
    const timer = this.#timer;
    // If this fails the old list stays, and the status line tells of the outage.
    const text = await request(`/chats?limit=${this.#limit}`).then((r) => r.text()).catch(() => null);
    if (text && text !== this.#drawn && timer === this.#timer) this.#draw(JSON.parse((this.#drawn = text)));
  }

  #draw({ model, chats, more }) {
    if (model) $("model").textContent = model;
    $("model").hidden = false;
    $("more").hidden = !more;
    const focused = $("chats").querySelector(":focus")?.href;
    $("chats").replaceChildren();
    for (const { id, title, updated, state } of chats) {
      const link = add(add($("chats"), "li"), "a");
      link.href = `/?chat=${encodeURIComponent(id)}`;
      add(link, "span", "", title ?? id).dir = "auto";
      add(link, "small", state, CHAT_STATES[state] ?? (updated ? WHEN.format(new Date(updated)) : ""));
      if (link.href === focused) link.focus();
      if (id === this.#current) {
        link.ariaCurrent = "page";
        document.title = `${title ?? id} · trio_agent chat`;
      }
    }
  }
}
