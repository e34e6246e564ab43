import assert from "node:assert/strict";
import { test } from "node:test";
import { PNG, library, newId, openGate, post, until, url } from "./support.mjs";

class Tab extends library.HttpAgent {
  events = [];

  constructor(threadId = newId()) {
    super({ url: `${url}/ag-ui`, threadId });
    this.subscribe({ onEvent: ({ event }) => void this.events.push(event) });
  }

  say(content, options) {
    this.prompt = typeof content === "string" ? `${content} ${newId()}` : content;
    this.sent = { id: newId(), role: "user", content: this.prompt };
    this.addMessage({ ...this.sent });
    return this.runAgent(options);
  }

  answer(payload) {
    const entry = ({ id }) => ({ interruptId: id, status: payload ? "resolved" : "cancelled", payload });
    return this.runAgent({ resume: this.pendingInterrupts.map(entry) });
  }

  async reloaded() {
    const tab = new Tab(this.threadId);
    await tab.runAgent();
    return tab;
  }

  of = (role) => this.messages.filter((m) => m.role === role && m.content).map((m) => m.content);
  seen = (type) => this.events.filter((event) => event.type === type);
  end = () => this.events.at(-1);

  // The client has these texts, and a reload shows the same as it has.
  async check(...texts) {
    assert.deepEqual(this.of("assistant"), texts);
    const kept = (tab) => tab.messages.filter((m) => m.content || m.toolCalls);
    assert.deepEqual(kept(await this.reloaded()), kept(this));
  }
}

test("text, reasoning, arguments, progress and results", async () => {
  const tab = new Tab();
  await tab.say("tools");
  await tab.check("I look.", "All done.");
  const streamed = (type) => tab.seen(type).map((event) => event.delta);
  assert.deepEqual(streamed("TEXT_MESSAGE_CONTENT"), ["I ", "look.", "All ", "done."]);
  assert.deepEqual(streamed("TOOL_CALL_ARGS"), ['{"at": "sky"}', "{}"]);
  assert.deepEqual(tab.of("reasoning"), ["Let me see."]);
  assert.equal(tab.seen("CUSTOM")[0].value.text, "looking");
  assert.deepEqual(JSON.parse(tab.seen("TOOL_CALL_RESULT")[0].content), { sky: "blue" });
  assert.equal(tab.messages.find((m) => m.toolCallId === "c3").error, "error");
  assert.deepEqual(tab.end().outcome, { type: "success" });
  assert.ok(tab.end().usage[0].totalTokens >= 7);
});

for (const [payload, result] of [
  [{ approved: true }, /^Deployed to prod/],
  [{ approved: true, editedArgs: { to: "test" } }, /^Deployed to test/],
  [{ approved: false, reason: "Not now." }, /denied.*Not now/],
  [undefined, /denied/],
]) {
  test(`an approval, after a reload: ${JSON.stringify(payload)}`, async () => {
    const first = new Tab();
    await first.say("approve");
    const tab = await first.reloaded();
    assert.deepEqual(tab.pendingInterrupts, first.pendingInterrupts);
    assert.equal(tab.pendingInterrupts[0].toolCallId, "c2");
    await tab.answer(payload);
    assert.match(tab.of("tool")[0], result);
    await tab.check("All done.");
    await first.answer({ approved: true }); // It is late, and is only told what has happened.
    assert.deepEqual(first.messages, tab.messages);
  });
}

test("a new message in place of an approval", async () => {
  const tab = new Tab();
  await tab.say("entrust");
  await tab.say("hello", { resume: [{ interruptId: tab.pendingInterrupts[0].id, status: "cancelled" }] });
  await tab.check("I help.", "Answer 1 after 2 prompts, 0 files.");
  assert.equal(tab.seen("SUBAGENT_ERROR").length, 1);
});

test("a tool that the browser runs", async () => {
  const tab = new Tab();
  await tab.say("browser");
  assert.deepEqual(tab.end().outcome, { type: "success", pendingToolCallIds: ["c1"] });
  tab.addMessage({ id: newId(), role: "tool", toolCallId: "c1", content: "red" });
  await tab.runAgent();
  assert.deepEqual(tab.of("tool"), ["red"]);
  await tab.check("All done.");
});

test("a browser's result that comes with the next message", async () => {
  const tab = new Tab();
  await tab.say("browser");
  tab.addMessage({ id: newId(), role: "tool", toolCallId: "c1", content: "red" });
  await tab.say("hello");
  assert.deepEqual(tab.of("tool"), ["red"]);
  await tab.check("Answer 1 after 2 prompts, 0 files.");
});

test("an approval and a browser's tool at once", async () => {
  const tab = new Tab();
  await tab.say("both");
  await tab.answer({ approved: true });
  assert.deepEqual(tab.end().outcome.pendingToolCallIds, ["c1"]);
  tab.addMessage({ id: newId(), role: "tool", toolCallId: "c1", content: "", error: "No screen." });
  await tab.runAgent();
  assert.deepEqual(tab.of("tool").sort(), ["Deployed to prod", "No screen."]);
});

test("a sub-agent that retries, and needs an approval", async () => {
  const tab = new Tab();
  await tab.say("delegate");
  const [{ subagentRunId, parentToolCallId }] = tab.seen("SUBAGENT_STARTED");
  assert.equal(parentToolCallId, "c2");
  assert.equal(tab.pendingInterrupts[0].subagentRunId, subagentRunId);
  await tab.answer({ approved: true });
  assert.deepEqual(tab.seen("SUBAGENT_FINISHED").map((e) => e.outcome.type), ["suspended", "success"]);
  await tab.check("I help.", "Helped.", "All done.");
});

for (const play of ["retry", "review"]) {
  test(`text is taken back: ${play}`, async () => {
    const tab = new Tab();
    await tab.say(play);
    await tab.check("All done.");
    assert.deepEqual([tab.of("reasoning"), tab.messages.filter((m) => m.toolCalls)], [[], []]);
  });
}

test("a failure, and another try", async () => {
  const tab = new Tab();
  await tab.say("fail");
  assert.deepEqual([tab.end().type, tab.end().code], ["RUN_ERROR", "model_error"]);
  assert.doesNotMatch(JSON.stringify(tab.events), /secret/);
  await tab.check("So far");
  await tab.runAgent();
  await tab.check("So far", "All done.");
});

test("stop", async () => {
  const tab = new Tab();
  const running = tab.say("slow");
  await until(() => tab.of("assistant").length);
  await post(`/ag-ui/${tab.threadId}/stop`, {});
  await running;
  assert.deepEqual(tab.end().outcome, { type: "cancelled" });
  await tab.check("One ");
});

test("rejoining, from the same tab and from another", async () => {
  const tab = new Tab();
  const cut = tab.say("slow");
  await until(() => tab.of("assistant").length);
  await tab.detachActiveRun();
  await cut;
  const other = new Tab(tab.threadId);
  const runs = [tab.runAgent(), other.runAgent()];
  await until(() => other.of("assistant").length && tab.seen("RUN_STARTED").length === 2);
  await openGate(tab.prompt);
  await Promise.all(runs);
  await tab.check("One two.");
  await other.check("One two.");
});

test("regenerate and edit, before and after a reload", async () => {
  let tab = new Tab();
  await tab.say("hello");
  await tab.say("again");
  tab.setMessages(tab.messages.slice(0, -1));
  await tab.runAgent();
  await tab.check("Answer 1 after 1 prompts, 0 files.", "Answer 2 after 2 prompts, 0 files.");
  tab = await tab.reloaded();
  tab.setMessages([{ ...tab.messages[0], content: `edited ${newId()}` }]);
  await tab.runAgent();
  await tab.check("Answer 1 after 1 prompts, 0 files.");
  assert.match(tab.of("user").join(), /^edited [\w-]+$/);
});

test("a file, and a request that is sent twice", async () => {
  const [tab, twin] = [new Tab(), new Tab()];
  const image = { type: "image", source: { type: "data", value: PNG, mimeType: "image/png" } };
  twin.threadId = tab.threadId;
  await tab.say([{ type: "text", text: newId() }, image]);
  twin.addMessage(tab.sent);
  await twin.runAgent();
  await twin.check("Answer 1 after 1 prompts, 1 files.");
  assert.deepEqual(twin.of("user"), [tab.prompt]);
});

test("malformed requests", async () => {
  const body = { threadId: newId(), runId: "r", messages: [] };
  assert.equal((await post("/ag-ui", body)).status, 200);
  assert.equal((await post("/ag-ui", body, "text/plain")).status, 400);
  for (const bad of [[], {}, { ...body, threadId: 1 }, { ...body, messages: [1] }]) {
    assert.equal((await post("/ag-ui", bad)).status, 400);
  }
});
