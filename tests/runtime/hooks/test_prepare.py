import attrs
import pytest

from trio_agent import Agent, Answers, Approve, Conversation, Hook, Message, TextPart, tool
from trio_agent.errors import RateLimited, UsageError
from trio_agent.models import _encoding
from trio_agent.testing import ScriptedModel, Turn

from ...models.strict import Strict, calling
from ...support import Rig, assert_can_go_on, call, statuses
from . import hook


def changing(change):
    async def prepare(round):
        return change(round)

    return hook(prepare=prepare)


def user(text):
    return Message("user", (TextPart(text),))


async def test_it_sees_each_request_and_the_first_hook_goes_first(autojump_clock):
    rounds = []

    def note(round):
        rounds.append((round.number, len(round.messages), round.deps, round.conversation))
        return round.replace(instructions=round.instructions + "1")

    hooks = [changing(note), changing(lambda r: r.replace(instructions=r.instructions + "2"))]
    turns = Turn(calls=[call("a")]), Turn(error=RateLimited("wait")), Turn(text="done")
    rig = Rig(*turns, hooks=hooks, instructions="0")
    await rig.agent.run("hi", conversation := Conversation(), deps="me")
    assert rounds == [(n, size, "me", conversation) for n, size in [(1, 1), (2, 3), (2, 3)]]
    assert [request.instructions for request in rig.model.requests] == ["012"] * 3


async def test_only_the_rounds_tools_run(autojump_clock):
    async def extra() -> str:
        return "extra"

    calls = [call("a"), call("b", "extra")]
    rig = Rig(Turn(calls=calls), Turn(), hooks=[changing(lambda r: r.replace(tools=[extra]))])
    await rig.agent.run("hi", conversation := Conversation())
    assert (statuses(conversation), rig.started) == (["error", "ok"], [])
    assert [each.name for each in rig.model.requests[0].tools] == ["extra"]


@pytest.mark.parametrize("is_admin", [True, False])
async def test_resumed_calls_get_their_round_anew(is_admin, autojump_clock):
    seen = []

    def per_user(round):
        seen.append((round.number, [message.role for message in round.messages]))
        return round if round.deps else round.replace(tools=[])

    deploy = tool(lambda: "deployed", name="deploy", permission="ask")
    rig = Rig(Turn(calls=[call("a", "deploy")]), Turn(), tools=[deploy], hooks=[changing(per_user)])
    [pending] = (await rig.agent.run("hi", conversation := Conversation(), deps=True)).pending
    await rig.agent.run(Answers({pending.id: Approve()}), conversation, deps=is_admin)
    assert statuses(conversation) == ["ok" if is_admin else "error"]
    assert seen[0] == seen[1] == (1, ["user"])


async def test_changed_messages_and_another_model_serve_one_request():
    other = ScriptedModel([Turn(text="other")], name="other")
    change = changing(
        lambda r: r.replace(model=other, messages=[*r.messages, user("!"), user(" ")])
    )
    rig = Rig(hooks=[change])
    await rig.agent.run("hi", conversation := Conversation())
    assert other.requests[0].messages == (user("hi"), user("!"))
    assert [message.text for message in conversation.messages] == ["hi", "other"]
    assert rig.usages[0].model == "other"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda r: r.replace(messages=r.messages[:-1]), "have no results"),
        (lambda r: r.replace(messages=r.messages[::2]), "does not follow that call"),
        (lambda r: r.replace(messages=r.messages[1:]), "begin with a message from the user"),
        (lambda r: r.replace(messages=r.messages * 2), "used twice"),
        (lambda r: r.replace(messages=[]), "begin with"),
        (lambda r: r.replace(messages=[{"role": "user"}]), "not a Message"),
        (lambda r: r.replace(messages=[Message("system", ())]), "the role 'system'"),
        (lambda r: r.replace(messages=[Message("user", ("hi",))]), "cannot hold 'hi'"),
        (lambda r: attrs.evolve(r, messages=r.messages[:-1]), "have no results"),
        (lambda r: r.replace(tools=r.tools * 2), "two tools are named"),
        (lambda r: r.replace(model="gpt"), "a model is"),
        (lambda r: r.replace(instructions=5), "instructions must be"),
        (lambda r: r.replace(number=5), "'number' cannot be replaced"),
        (lambda r: None, "has to return a Round"),
    ],
)
async def test_a_bad_round_fails_the_reply_before_it_is_sent(change, cause, autojump_clock):
    rig = Rig(Turn(calls=[call("a")]), hooks=[changing(lambda r: change(r) if r.number > 1 else r)])
    with pytest.raises(UsageError, match=cause):
        await rig.agent.run("hi", conversation := Conversation())
    assert len(rig.model.requests) == 1
    await assert_can_go_on(conversation)


class Plain(Hook):
    def prepare(self, round):
        return round


class Async(Hook):
    async def redact(self, call, text):
        return text


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        (Hook(), "a list"),
        ([Hook], "an instance"),
        ([print], "an instance"),
        ([Plain()], "Plain.prepare has to be an `async def`"),
        ([Async()], "Async.redact has to be a plain"),
    ],
)
def test_a_bad_hook_is_refused_at_once(hooks, cause):
    with pytest.raises(UsageError, match=cause):
        Agent(ScriptedModel([]), hooks=hooks)


@pytest.mark.parametrize("server", ["openai", "anthropic", "openai responses"])
async def test_a_round_encodes_only_what_it_adds(server, monkeypatch, autojump_clock):
    encoded, dumps = [], _encoding.dumps
    monkeypatch.setattr(_encoding, "dumps", lambda v: encoded.append(dumps(v)) or encoded[-1])
    mock = Strict(server, *(calling(server, [(f"c{n}", "write", "{}")]) for n in range(9)))
    change = changing(lambda r: r.replace(instructions=f"Round {r.number}", tools=r.tools[:1]))
    await Agent(mock.model, tools=Rig().agent.tools, hooks=[change]).run("the first prompt")
    assert len(mock.requests) == 10
    assert sum(b"the first prompt" in piece for piece in encoded) == 2
