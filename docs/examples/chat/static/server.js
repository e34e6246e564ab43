// Talking to chat_routes.py: one stream comes in, and commands go out.

/** A request failed. `code` is the server's word for why, or one of ours. See words.js. */
export class Refused extends Error {
  constructor(code) {
    super(code);
    this.code = code;
  }
}

const PATIENCE = 45_000; // Milliseconds of silence, after which a connection is not trusted.
const STATUSES = { 400: "bad_request", 413: "too_large", 502: "unreachable", 504: "unreachable" };

export async function request(url, options) {
  const response = await fetch(url, options).catch(() => null);
  if (!response) throw new Refused("unreachable");
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refused(body?.error ?? STATUSES[response.status]);
}

/** Resolves once the server has accepted the command. What comes of it arrives through Follower. */
export async function post(url, body) {
  const headers = { "content-type": "application/json" };
  const response = await request(url, { method: "POST", headers, body: JSON.stringify(body) });
  // We have no use for a reply's own stream. But without a Runner, hanging up would stop the reply.
  const rest = response.headers.has("x-reply-goes-on") ? response.body.cancel() : response.blob();
  rest.catch(() => {});
}

/**
 * Owns the connection that follows a conversation, and the cursor of the last event.
 *
 * `onEvent` gets each event once, in order, however often the connection is replaced. After
 * `onReset` they start again from the first. `onProblem` gets a code, or null when all is well.
 */
export class Follower {
  #url;
  #listener;
  #cursor = "";
  #source = null;
  #timer;

  constructor(url, listener) {
    this.#url = url;
    this.#listener = listener;
    // Over HTTP/1.1 a browser gives a site six connections for all its tabs, so hidden tabs let go.
    document.addEventListener("visibilitychange", () => this.#connect());
    addEventListener("online", () => this.#connect());
    this.#connect();
  }

  #connect() {
    this.#source?.close();
    this.#source = null;
    clearTimeout(this.#timer);
    if (document.hidden) return;

    const url = this.#url + (this.#cursor && `?after=${encodeURIComponent(this.#cursor)}`);
    const source = (this.#source = new EventSource(url));
    // When a phone changes network, its old connections fall silent without an error.
    this.#connectIn(PATIENCE);
    source.onopen = () => this.#listener.onProblem(null);
    source.onmessage = ({ data, lastEventId }) => {
      this.#cursor = lastEventId || this.#cursor;
      this.#connectIn(PATIENCE);
      this.#listener.onEvent(JSON.parse(data));
    };
    source.onerror = () => {
      // EventSource mends a broken connection by itself, but gives up if it is refused.
      if (source.readyState === EventSource.CLOSED) this.#recover(source);
      else this.#listener.onProblem("unreachable");
    };
  }

  /** EventSource does not tell why it was refused, so ask again. */
  async #recover(source) {
    const options = { headers: this.#cursor ? { "last-event-id": this.#cursor } : {} };
    const hangUp = (response) => response.body.cancel();
    const error = await request(this.#url, options).then(hangUp).catch((error) => error);
    if (source !== this.#source) return;
    if (error?.code === "invalid_cursor") {
      this.#cursor = "";
      this.#listener.onReset();
      this.#connect();
    } else {
      this.#listener.onProblem(error ? (error.code ?? "internal_error") : "unreachable");
      this.#connectIn(2000);
    }
  }

  #connectIn(milliseconds) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#connect(), milliseconds);
  }
}
