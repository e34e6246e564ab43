import { add, setText } from "./dom.js";
import * as words from "./words.js";

export function drawPrompt(parent, text, tag = "div") {
  const bubble = add(parent, tag, "prompt");
  add(bubble, "span", "unseen", "You: ");
  add(bubble, "p", "", text).dir = "auto";
  return bubble;
}

/**
 * Some characters are invisible, or turn the text after them around. With those a call could look
 * like another to the person who approves it, so we write them as JSON's escapes.
 */
function escapeInvisible(json) {
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return json.replace(/[\p{Cf}\p{Default_Ignorable_Code_Point}]/gu, (found) => found.split("").map(escape).join(""));
}

/** One tool call. Owns its box. */
class Card {
  #label;
  #subagent;

  constructor(parent, call) {
    this.name = call.name;
    this.box = Object.assign(add(parent, "div", "call"), { role: "group", ariaLabel: `Tool ${call.name}` });
    const heading = add(this.box, "div", "heading");
    add(heading, "b", "", call.name);
    this.#label = add(heading, "span", "state");
    this.arguments = add(this.box, "code");
    this.steps = add(this.box, "div");
    this.output = add(this.box, "samp");
  }

  show(state) {
    this.box.dataset.state = state;
    [this.#label.textContent, this.box.dataset.tone] = words.CALL_STATES[state] ?? [state, ""];
    return this;
  }

  /** If the tool is itself an agent, what that agent does. */
  subagent(waiting) {
    return (this.#subagent ??= new Transcript(this.steps, waiting));
  }

  cutOff() {
    if (this.box.dataset.state === "running") this.show("unknown");
    this.#subagent?.cutOff();
  }
}

/** Draws events. Owns the children of `root`, and knows nothing but what the events have told it. */
export class Transcript {
  #root;
  #cards = new Map(); // By call id.
  #waiting; // Cards by the id of their answer. Shared with sub-agents, whose calls can wait too.
  #response = null; // The box of the model's current response.
  #answer = null; // Its text, if it has had any since the reply started.

  constructor(root, waiting = new Map()) {
    this.#root = root;
    this.#waiting = waiting;
  }

  /** The text of the latest response of the latest reply. */
  get answer() {
    return this.#answer?.isConnected ? this.#answer.textContent : "";
  }

  draw(event) {
    switch (event.type) {
      case "reply_started":
        this.#answer = null;
        break;
      case "prompted": {
        const bubble = this.#prompt(event.message.id, event.message.text);
        this.#listFiles(bubble, event.message.attachments);
        break;
      }
      case "steered":
        this.#prompt(event.message_id, event.text);
        break;
      case "rewound":
        this.#rewind(event.message_id);
        break;
      case "request_started":
        if (event.message_id) this.#beginResponse(event.message_id);
        break;
      case "reasoning_delta":
        this.#reasoning().append(event.text);
        break;
      case "text_delta":
        this.#text().append(event.text);
        break;
      case "retrying":
        this.#response?.replaceChildren();
        break;
      case "response_voided":
        this.#find(event.message_id)?.replaceChildren();
        break;
      case "tool_requested":
        this.#card(event.call).show("queued");
        break;
      case "tool_started":
        this.#card(event.call).show("running").output.replaceChildren(); // It may be a second run.
        break;
      case "tool_progress":
        this.#card(event.call).output.append(event.text);
        break;
      case "tool_finished": {
        const { status, started } = event.result;
        const { output } = this.#card(event.call).show(status === "interrupted" && !started ? "cancelled" : status);
        output.textContent = event.result.output;
        this.#listFiles(output, event.result.attachments);
        break;
      }
      case "approval_required":
      case "execution_required":
        this.#waiting.set(event.pending.id, this.#card(event.pending.call).show(event.pending.kind));
        break;
      case "subagent_event":
        // The card has the sub-agent's prompt already, in its arguments.
        if (event.event.type !== "prompted") this.#card(event.call).subagent(this.#waiting).draw(event.event);
        break;
      case "compacted":
        this.note({ text: words.compaction(event) });
        break;
      case "attachment_withheld":
        this.note({ text: `The model could not read ${event.name ?? "a file"}, and goes on without it.` });
        break;
      case "reply_ended":
        if (event.reason !== "parked") this.cutOff();
        break;
    }
  }

  note({ text, tone = "" }) {
    const box = add(this.#root, "div", "note");
    box.dataset.tone = tone;
    add(box, "p", "", text);
    return box;
  }

  /** The box of a call that waits for an answer. */
  boxOf(pending) {
    return (this.#waiting.get(pending.id) ?? this.#card(pending.call)).show(pending.kind).box;
  }

  /** No call is running any more, even if we were never told its result. */
  cutOff() {
    for (const card of this.#cards.values()) card.cutOff();
  }

  #card(call) {
    if (!this.#cards.get(call.id)?.box.isConnected) this.#cards.set(call.id, new Card(this.#root, call));
    const card = this.#cards.get(call.id);
    // Whoever approves a call may change its arguments.
    setText(card.arguments, escapeInvisible(call.arguments));
    return card;
  }

  #prompt(messageId, text) {
    this.#response = null;
    const bubble = drawPrompt(this.#root, text);
    bubble.dataset.message = messageId;
    return bubble;
  }

  #listFiles(parent, attachments = []) {
    for (const file of attachments) add(add(parent, "div"), "small", "", `Attached: ${file.name ?? file.media_type}`);
  }

  #beginResponse(messageId = "") {
    this.#response = add(this.#root, "div");
    this.#response.dataset.message = messageId;
    return this.#response;
  }

  #text() {
    const response = this.#response ?? this.#beginResponse();
    let text = response.querySelector(".answer");
    if (!text) {
      add(response, "span", "unseen", "Assistant: ");
      text = Object.assign(add(response, "p", "answer"), { dir: "auto" });
    }
    return (this.#answer = text);
  }

  #reasoning() {
    const response = this.#response ?? this.#beginResponse();
    let text = response.querySelector(".reasoning p");
    if (!text) {
      const details = add(response, "details", "reasoning");
      add(details, "summary", "", "Reasoning");
      text = add(details, "p");
    }
    return text;
  }

  #find(messageId) {
    return [...this.#root.children].findLast((child) => child.dataset.message === messageId);
  }

  #rewind(messageId) {
    const first = this.#find(messageId);
    while (first?.isConnected) this.#root.lastChild.remove();
  }
}
