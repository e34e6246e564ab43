import { $, add } from "./dom.js";
import { drawPrompt } from "./transcript.js";

// A browser may forbid storage, or have no room in it. Then the page works on without it.
export function recall(storage, key) {
  try {
    return JSON.parse(window[storage].getItem(key));
  } catch {
    return null;
  }
}

export function remember(storage, key, value) {
  try {
    if (value === null) window[storage].removeItem(key);
    else window[storage].setItem(key, JSON.stringify(value));
  } catch {}
}

const GAP = "\n\n"; // Between the texts that share a draft.

function without(draft, text) {
  return (GAP + draft + GAP).replace(GAP + text + GAP, GAP).slice(GAP.length, -GAP.length);
}

/**
 * Owns what the user has written, until the followed stream shows it in the conversation.
 *
 * A text is first the draft, and then a message in the outbox. If sending fails, or the page is
 * reloaded meanwhile, it goes back into the draft. The server may have got it all the same, so we
 * go on watching for it, and take it out of the draft if it arrives.
 */
export class Composer {
  #box = $("prompt");
  #draftKey;
  #outboxKey;
  // The messages that were sent and have not arrived. Each has its `text`, a `label` to show under
  // it, `isBack` once it is in the draft again, and `after`: the value of #arrived when it was sent.
  #outbox;
  #arrived = 0; // How many of the user's messages the stream has shown.

  constructor(chat) {
    this.#draftKey = `draft:${chat}`;
    this.#outboxKey = `outbox:${chat}`;
    this.#outbox = recall("sessionStorage", this.#outboxKey) ?? [];
    const saved = recall("sessionStorage", this.#draftKey) ?? recall("localStorage", this.#draftKey);
    this.#box.value ||= saved ?? ""; // The user may have begun to type before this script came.
    for (const message of this.#outbox) this.giveBack(message);
    this.#resize();
    addEventListener("resize", () => this.#resize());
    this.#box.oninput = () => this.#setDraft(this.#box.value);
    this.#box.onkeydown = (event) => {
      // Enter also confirms a word in an input method, and a touch keyboard has no Shift+Enter.
      const isForText = event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches;
      if (event.key !== "Enter" || isForText) return;
      event.preventDefault();
      this.#box.form.requestSubmit();
    };
  }

  /** How many messages are on their way. */
  get waiting() {
    return this.#outbox.filter((message) => !message.isBack).length;
  }

  /** Empty the message box, and return what was in it. */
  takeDraft() {
    const text = this.#box.value;
    if (!text.trim()) return null;
    this.#outbox = this.#outbox.filter((message) => !message.isBack);
    this.#setDraft("");
    return text;
  }

  /** Show a text as being on its way. The result is for `giveBack`. */
  watch(text, label) {
    const message = { text: text.toWellFormed(), label, after: this.#arrived, isBack: false };
    this.#setOutbox([...this.#outbox, message]);
    return message;
  }

  /** Put a message back into the draft. Returns false if there is no need, since it has arrived. */
  giveBack(message) {
    if (message.isBack || !this.#outbox.includes(message)) return false;
    // Messages can fail in any order, but the draft should have them in the order they were sent.
    // So take out those that came back earlier, unless the user has edited them, and put all in front.
    const texts = [];
    let rest = this.#box.value;
    for (const other of this.#outbox.filter((m) => m.isBack || m === message)) {
      const shorter = other.isBack ? without(rest, other.text) : rest;
      if (other === message || shorter !== rest) texts.push(other.text);
      rest = shorter;
    }
    message.isBack = true;
    this.#setDraft([...texts, rest].filter(Boolean).join(GAP));
    this.#setOutbox(this.#outbox);
    return true;
  }

  /** The stream shows a message of the user's. Returns true if we had called it unsent. */
  arrive(text) {
    this.#arrived += 1;
    const message = this.#outbox.find((m) => m.text === text && m.after < this.#arrived);
    if (!message) return false;
    this.#setOutbox(this.#outbox.filter((other) => other !== message));
    if (message.isBack) this.#setDraft(without(this.#box.value, text));
    return message.isBack;
  }

  /** The stream starts again from its beginning. */
  reset() {
    this.#arrived = 0;
    for (const message of this.#outbox) message.after = 0;
  }

  #setDraft(text) {
    if (this.#box.value !== text) this.#box.value = text;
    // Each tab keeps its own draft. The one written last is also kept for after its tab is closed.
    remember("sessionStorage", this.#draftKey, text);
    remember("localStorage", this.#draftKey, text || null);
    this.#resize();
  }

  #setOutbox(messages) {
    this.#outbox = messages;
    remember("sessionStorage", this.#outboxKey, messages);
    $("outbox").replaceChildren();
    for (const { text, label, isBack } of messages) {
      if (!isBack) add(drawPrompt($("outbox"), text, "li"), "small", "", label);
    }
  }

  #resize() {
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }
}
