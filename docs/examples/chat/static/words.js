// What the page says for the server's codes. There may be more codes than these.

const CAUSES = {
  authentication_failed: "the model's provider did not accept the server's API key",
  rate_limited: "the model's provider is getting too many requests, or the quota is used up",
  context_overflow: "the conversation has grown too long for the model",
  stream_truncated: "the connection to the model broke off",
  stream_stalled: "the model stopped responding",
  rejected: "the model's answer did not pass the server's checks",
  invalid_output: "the model's answer was not in the form that was asked for",
  model_error: "the model could not be reached, or turned the request down",
  store_error: "the server could not use its database",
  format_error: "the server cannot read this conversation",
};

export const cause = (error) => CAUSES[error] ?? "something went wrong on the server";

const REFUSALS = {
  unreachable: "the server could not be reached",
  too_large: "it is too long",
  bad_request: "the server did not accept it",
  conversation_busy: "a reply is already running in this chat",
  invalid_answers: "that call is no longer waiting for an answer",
  nothing_to_continue: "there is nothing left to continue",
  reply_ended: "the reply ended before it could take the message in",
  too_many: "too many other messages are still waiting to join the reply",
};

export const refusal = (error) => REFUSALS[error] ?? cause(error);

/** For each state of a call, its words and its colour. */
export const CALL_STATES = {
  queued: ["Waiting", ""],
  running: ["Running…", "busy"],
  approval: ["Needs approval", "wary"],
  execution: ["Waiting for another app to run it", "wary"],
  unknown: ["Cut off, outcome unknown", "wary"],
  ok: ["Done", "good"],
  error: ["Failed", "bad"],
  denied: ["Denied", "bad"],
  timed_out: ["Timed out", "bad"],
  interrupted: ["Cut short", "wary"],
  cancelled: ["Not run", ""],
};

export const CHAT_STATES = { running: "Replying", parked: "Waiting for you", unfinished: "Unfinished" };

// As in ReplyResult.truncated and ReplyResult.refused.
const OUT_OF_TOKENS = ["length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"];
const CUT_BY_PROVIDER = ["incomplete", "server_timeout"];
const REFUSED = ["refusal", "content_filter"];

/**
 * What to say for a reply_ended event, or null if the conversation speaks for itself.
 * `offer` is the label of a button that continues the reply, or that sends `prompt` if there is one.
 */
export function ending({ reason, finish_reason, error, unfinished }) {
  const note = (tone, text, offer, prompt) => ({ tone, text, offer, prompt });
  const cut = (text) => note("wary", text, "Ask for the rest", "Please go on from where you were cut off.");
  if (reason === "worker_lost") {
    return note("bad", "The server that was writing this reply went down.", unfinished && "Continue");
  }
  if (unfinished) return note("wary", "The server shut down before this reply was finished.", "Continue");
  switch (reason) {
    case "parked":
      return null;
    case "interrupted":
      return note("", "This reply was stopped.", "Continue");
    case "failed":
      return note("bad", `This reply failed: ${cause(error)}.`, "Try again");
    case "limit_exceeded":
      return note("wary", "This reply reached the server's limit on how much one reply may do.", "Continue");
    case "completed":
      if (OUT_OF_TOKENS.includes(finish_reason)) return cut("This answer was cut off at the model's length limit.");
      if (CUT_BY_PROVIDER.includes(finish_reason)) return cut("The model's provider cut this answer off.");
      if (REFUSED.includes(finish_reason)) return note("wary", "The model, or its provider's filter, declined to answer.");
      return null;
    default:
      return note("", "This reply has ended.");
  }
}

export function compaction({ error, summarised, clipped }) {
  if (error) return "The conversation grew long, so the model no longer sees its oldest messages.";
  if (summarised) return "The conversation grew long, so the model now sees a summary of its oldest messages.";
  if (clipped) return "A message was too long for the model, so it sees only a part of it.";
  return "The conversation grew long, so the model no longer sees the oldest output of tools.";
}
