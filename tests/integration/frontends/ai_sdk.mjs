import assert from "node:assert/strict";
import { test } from "node:test";
import { PNG, library as ai, newId, openGate, packageName, post, until, url } from "./support.mjs";

const version = packageName === "ai-6" ? 6 : 7;
const history = async (id) => (await fetch(`${url}/ai-sdk/${id}`)).json();

// `useChat` is this class, with its state kept in React.
class Tab extends ai.AbstractChat {
  constructor(id = newId(), messages = []) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage(at, message) {
        state.messages = state.messages.with(at, structuredClone(message));
        message.parts.forEach((part) => state.states.add(part.preliminary ? "progress" : part.state));
      },
      snapshot: structuredClone,
      states: new Set(),
      toRun: [],
      requests: 0,
    };
    const counting = (...request) => (state.requests++, fetch(...request));
    super({
      id,
      state,
      transport: new ai.DefaultChatTransport({ api: `${url}/ai-sdk?version=${version}`, fetch: counting }),
      onToolCall: ({ toolCall }) => void state.toRun.push(toolCall),
      onFinish: ({ finishReason }) => (state.finishReason = finishReason),
      sendAutomaticallyWhen: (options) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(options) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(options),
    });
  }

  say(text, more) {
    this.prompt = `${text} ${newId()}`;
    return this.sendMessage({ text: this.prompt, ...more });
  }

  // Does what makes the client send a request by itself, and waits for the end of that.
  async settled(act) {
    const before = this.state.requests;
    await act();
    await until(() => this.state.requests > before && ["ready", "error"].includes(this.status));
  }

  answer(approved, reason) {
    const { id } = this.calls().find((part) => part.state === "approval-requested").approval;
    return this.settled(() => this.addToolApprovalResponse({ id, approved, reason }));
  }

  async reloaded() {
    return new Tab(this.id, await ai.validateUIMessages({ messages: await history(this.id) }));
  }

  // As docs/frontends.md has it, for a client that cannot drop a step by itself.
  parts() {
    const kept = [];
    for (const part of this.messages.filter((m) => m.role === "assistant").flatMap((m) => m.parts)) {
      if (part.type !== "data-voided") kept.push(part);
      else kept.length = kept.findLastIndex((p) => p.type === "step-start");
    }
    return kept;
  }

  of = (type) => this.parts().filter((part) => part.type === type);
  calls = () => this.parts().filter(ai.isToolUIPart);
  texts = () => this.of("text").map((part) => part.text);

  // The client has these texts, and a reload shows the same as it has.
  async check(...texts) {
    assert.ifError(this.error);
    assert.deepEqual(this.texts(), texts);
    const gist = (tab) => [
      tab.texts(),
      tab.messages.map((m) => (m.role === "user" ? m.parts : m.metadata)),
      tab.calls().map((part) => [part.toolCallId, part.state, part.input, part.output]).sort(),
      tab.of("data-subagent"),
    ];
    assert.deepEqual(gist(await this.reloaded()), gist(this));
  }
}

test("text, reasoning, arguments, progress and results", async () => {
  const tab = new Tab();
  await tab.say("tools");
  await tab.check("I look.", "All done.");
  assert.equal(tab.of("reasoning")[0].text, "Let me see.");
  const [look, missing] = tab.calls();
  assert.deepEqual([look.type, look.input, look.output], ["tool-look", { at: "sky" }, { sky: "blue" }]);
  assert.equal(missing.state, "output-error");
  assert.ok(tab.state.states.has("input-streaming") && tab.state.states.has("progress"));
  assert.deepEqual([tab.state.toRun, tab.state.requests, tab.state.finishReason], [[], 1, "stop"]);
});

for (const [approved, state] of [[true, "output-available"], [false, "output-denied"]]) {
  test(`an approval with a call behind it, after a reload: ${approved}`, async () => {
    const first = new Tab();
    await first.say("approve");
    await first.check();
    const tab = await first.reloaded();
    await tab.answer(approved, "Because.");
    await tab.check("All done.");
    assert.deepEqual([tab.calls()[0].state, tab.calls().length, tab.messages.length], [state, 2, 2]);
    await first.answer(true);
    assert.match(first.error.message, /invalid_answers/);
  });
}

test("a new message in place of an approval", async () => {
  const tab = new Tab();
  await tab.say("approve");
  await tab.say("hello");
  assert.deepEqual([tab.status, tab.texts()], ["ready", ["Answer 1 after 2 prompts, 0 files."]]);
});

test("a tool that the browser runs", async () => {
  const tab = new Tab();
  await tab.say("browser");
  assert.deepEqual(tab.state.toRun.map((call) => call.input), [{ of: "colour" }]);
  await tab.settled(() => tab.addToolOutput({ tool: "pick", toolCallId: "c1", output: { rgb: 1 } }));
  await tab.check("All done.");
  assert.deepEqual([tab.calls()[0].output, tab.state.toRun.length], [{ rgb: 1 }, 1]);
});

test("a browser's result that comes with the next message", async () => {
  const tab = new Tab();
  tab.sendAutomaticallyWhen = undefined;
  await tab.say("browser");
  await tab.addToolOutput({ tool: "pick", toolCallId: "c1", output: "red" });
  await tab.say("hello");
  assert.deepEqual([tab.texts(), tab.state.requests], [["Answer 1 after 2 prompts, 0 files."], 2]);
  assert.equal((await tab.reloaded()).calls()[0].output, "red");
});

test("an approval and a browser's tool at once", async () => {
  const tab = new Tab();
  await tab.say("both");
  const failure = { tool: "pick", toolCallId: "c1", state: "output-error", errorText: "No screen." };
  await tab.settled(() => tab.addToolOutput(failure));
  await tab.answer(true);
  await tab.check("All done.");
  assert.deepEqual([tab.calls()[0].errorText, tab.state.requests], ["No screen.", 3]);
});

test("a sub-agent that retries, and needs an approval", async () => {
  const tab = new Tab();
  await tab.say("delegate");
  await tab.check();
  await tab.answer(true);
  await tab.check("All done.");
  const { toolCallId, parts } = tab.of("data-subagent")[0].data;
  assert.equal(toolCallId, "c2");
  assert.deepEqual(parts.flatMap((part) => part.text ?? []), ["Again.", "I help.", "Helped."]);
});

for (const play of ["retry", "review"]) {
  test(`text is taken back: ${play}`, async () => {
    const tab = new Tab();
    await tab.say(play);
    await tab.check("All done.");
    if (version >= 7) assert.doesNotMatch(JSON.stringify(tab.lastMessage), /Wrong|Rude|Hm|voided/);
  });
}

test("a failure, and another try", async () => {
  const tab = new Tab();
  await tab.say("fail");
  assert.equal(tab.error.message, "The reply failed: model error.");
  assert.deepEqual([tab.texts(), tab.calls()[0].state], [["So far"], "output-error"]);
  assert.equal((await history(tab.id))[1].metadata.error, "model_error");
  await tab.sendMessage();
  assert.deepEqual([tab.status, tab.texts(), tab.messages.length], ["ready", ["So far", "All done."], 2]);
});

test("the token limit", async () => {
  const tab = new Tab();
  await tab.say("long");
  assert.equal(tab.state.finishReason, "length");
});

test("stop", async () => {
  const tab = new Tab();
  const running = tab.say("slow");
  await until(() => tab.texts()[0]);
  await post(`/ai-sdk/${tab.id}/stop`, { replyId: tab.lastMessage.metadata.replyId });
  await running;
  await tab.check("One ");
  assert.equal(tab.lastMessage.metadata.reason, "interrupted");
});

test("rejoining, from the same tab and after a reload", async () => {
  const tab = new Tab();
  const cut = tab.say("slow");
  await until(() => tab.texts()[0]);
  await tab.stop();
  await cut;
  const other = await tab.reloaded();
  const runs = [tab.resumeStream(), other.resumeStream()];
  await until(() => tab.status === "streaming" && other.status === "streaming");
  await openGate(tab.prompt);
  await Promise.all(runs);
  await tab.resumeStream(); // There is nothing to join by now.
  await tab.check("One two.");
  await other.check("One two.");
});

for (const reloads of [false, true]) {
  test(`regenerate and edit${reloads ? ", after a reload" : ""}`, async () => {
    let tab = new Tab();
    for (const text of ["one", "two", "three"]) await tab.say(text);
    const answer = (count, prompts) => `Answer ${count} after ${prompts} prompts, 0 files.`;
    if (reloads) tab = await tab.reloaded();
    await tab.regenerate();
    await tab.regenerate();
    await tab.check(answer(1, 1), answer(1, 2), answer(3, 3));
    await tab.say("edited", { messageId: tab.messages[2].id });
    await tab.check(answer(1, 1), answer(1, 2));
    await tab.regenerate({ messageId: tab.messages[1].id });
    await tab.check(answer(2, 1));
    await tab.say("edited", { messageId: tab.messages[0].id });
    await tab.check(answer(1, 1));
  });
}

test("a file, a request that is sent twice, and the same words twice", async () => {
  const tab = new Tab();
  const file = { type: "file", mediaType: "image/png", filename: "a.png", url: `data:image/png;base64,${PNG}` };
  await tab.say("hello", { files: [file] });
  const twin = new Tab(tab.id);
  await twin.sendMessage(tab.messages[0]);
  await twin.check("Answer 1 after 1 prompts, 1 files.");
  await twin.sendMessage({ text: tab.prompt, files: [file] });
  await twin.check("Answer 1 after 1 prompts, 1 files.", "Answer 2 after 2 prompts, 2 files.");
});

test("malformed requests", async () => {
  const body = { id: newId(), messages: [{ id: "u", role: "user", parts: [{ type: "text", text: "a" }] }] };
  assert.equal((await post("/ai-sdk", body, "text/plain")).status, 400);
  for (const bad of [null, {}, { ...body, id: "" }, { ...body, messages: [] }]) {
    assert.equal((await post("/ai-sdk", bad)).status, 400);
  }
});
