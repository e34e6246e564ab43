// The page draws one followed stream. A button only asks the server, and what comes of it is drawn
// when the stream tells of it. So all tabs show the same, and a reload changes nothing.

import { ChatList } from "./chats.js";
import { Composer, recall, remember } from "./composer.js";
import { $, add, keepingFocus, restFocus, setText, stickToEnd } from "./dom.js";
import { Follower, Refused, post } from "./server.js";
import { Transcript } from "./transcript.js";
import * as words from "./words.js";

// A browser gives a site six connections. Each steering message holds one until it joins the reply,
// and the stream, the list of chats and Stop need the other three.
const MOST_WAITING = 3;

const chat = new URLSearchParams(location.search).get("chat") || newChat();
const url = `/chats/${encodeURIComponent(chat)}`;
history.replaceState(null, "", `?chat=${encodeURIComponent(chat)}`);

const chats = new ChatList(chat);
const composer = new Composer(chat);
const scrollToEnd = stickToEnd($("log"));
let transcript = new Transcript($("transcript"));
let reply = null; // The one that can be stopped: its `id`, `isRunning`, and a `status` to show.
let outage = null; // Why the stream is down, if it is.
let hasConnected = false; // Whether the stream has ever been up.
let speaking; // The timer of the next announcement.

/** An id that is kept until it is used, so that "New chat" leads back to an unsent draft. */
function newChat() {
  const id = recall("sessionStorage", "new chat") ?? crypto.randomUUID();
  remember("sessionStorage", "new chat", id);
  return id;
}

// What the stream says

function onEvent(event) {
  transcript.draw(event);
  switch (event.type) {
    case "reply_started":
      withdrawOffers();
      reply = { id: event.reply_id, isRunning: true, status: "Replying…" };
      if (recall("sessionStorage", "new chat") === chat) remember("sessionStorage", "new chat", null);
      chats.refreshIn(100);
      announce("");
      break;
    case "prompted":
    case "steered":
      if (composer.arrive(event.text ?? event.message.text)) setText($("problem"), "");
      break;
    case "retrying":
      reply.status = `Trying again, because ${words.cause(event.error)}…`;
      break;
    case "request_started":
      reply.status = event.message_id ? "Replying…" : "Summarising the oldest messages…";
      break;
    case "reply_ended":
      onEnd(event);
      chats.refreshIn(100);
      break;
  }
}

function onEnd(event) {
  const { reply_id, reason, unfinished, pending } = event;
  const ending = words.ending(event);
  reply = unfinished ? { id: reply_id, status: "" } : null;
  if (ending) {
    const note = transcript.note(ending);
    const goOn = () => (ending.prompt ? send(ending.prompt) : command("continue", { reply_id }));
    if (ending.offer) offer(note, { [ending.offer]: goOn });
  } else if (reason === "parked") {
    const approvals = pending.filter(({ kind }) => kind === "approval");
    const names = approvals.map(({ call }) => call.name).join(", ");
    reply = { id: reply_id, status: names ? `Waiting for you to approve or deny: ${names}.` : "Waiting for another app." };
    for (const waiting of approvals) {
      const answer = (approve) => () => command("answer", { id: waiting.id, approve });
      offer(transcript.boxOf(waiting), { Approve: answer(true), Deny: answer(false) });
    }
  }
  announce(`${transcript.answer} ${ending?.text ?? ""}`);
}

function onReset() {
  $("transcript").replaceChildren();
  transcript = new Transcript($("transcript"));
  reply = null;
  composer.reset();
  chats.refreshIn(0);
  setText($("problem"), "This chat was deleted or replaced on the server. You now see what the server has.");
}

function onProblem(code) {
  outage = code;
  hasConnected ||= !code;
}

function showState() {
  let status = reply?.status ?? "";
  if (outage === "bad_request") status = "This address does not name a chat. Start a new one.";
  else if (outage) status = `This page may be out of date: ${words.refusal(outage)}. Reconnecting…`;
  setText($("status"), status);
  $("status").classList.toggle("offline", Boolean(outage));
  $("stop").disabled = !reply;
  $("prompt").placeholder = reply?.isRunning ? "Add to this reply" : "Message";
  // During an outage we would not learn that another tab has already answered or continued.
  for (const button of offers) button.disabled = Boolean(outage);
}

/** Tell a screen reader. The history arrives in a rush, of which only the end is read out. */
function announce(text) {
  clearTimeout(speaking);
  $("announcer").textContent = "";
  speaking = setTimeout(() => ($("announcer").textContent = text), 300);
}

// What the user asks for

const offers = []; // The buttons that answer or continue the latest reply.

function offer(box, actions) {
  const row = add(box, "div", "actions");
  for (const [label, action] of Object.entries(actions)) {
    const button = add(row, "button", label === "Approve" ? "primary" : "", label);
    // The second half of a double click could land on the button of another call.
    button.onclick = ({ detail }) => detail < 2 && action();
    offers.push(button);
  }
}

function withdrawOffers() {
  for (const button of offers.splice(0)) button.parentElement.remove();
}

async function command(route, body) {
  restFocus();
  setText($("problem"), "");
  try {
    await post(`${url}/${route}`, body);
  } catch (error) {
    setText($("problem"), `That did not work: ${words.refusal(error.code)}.`);
  }
}

async function send(text) {
  const steers = reply?.isRunning;
  const message = composer.watch(text, steers ? "Waiting to join the reply…" : "Sending…");
  setText($("problem"), "");
  scrollToEnd();
  try {
    if (composer.waiting > MOST_WAITING) throw new Refused("too_many");
    if (steers) await post(`${url}/steer`, { text: message.text, reply_id: reply.id });
    else await post(`${url}/reply`, { prompt: message.text });
  } catch (error) {
    if (composer.giveBack(message)) {
      setText($("problem"), `Your message is back in the box, because ${words.refusal(error.code)}.`);
    }
  }
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  $("prompt").focus();
  if (outage && !hasConnected) {
    // The history is still to come, and an old message with the same text would pass for this one.
    setText($("problem"), `Your message was not sent, because ${words.refusal(outage)}.`);
    return;
  }
  const text = composer.takeDraft();
  if (text) send(text);
};

// With the id of the reply on screen, a late click spares any reply that has begun since.
$("stop").onclick = () => command("stop", { reply_id: reply.id });

const updating = (handle) => (value) =>
  keepingFocus(() => {
    handle(value);
    showState();
  });

new Follower(`${url}/events`, {
  onEvent: updating(onEvent),
  onReset: updating(onReset),
  onProblem: updating(onProblem),
});
