"""A provider refuses a file, and the conversation goes on without it."""

import json
from pathlib import Path

import pytest
import trio

from trio_agent import Agent, Attachment, Conversation, ModelError, ToolResult, events, tool
from trio_agent.errors import AuthenticationFailed, ContextOverflow, RateLimited
from trio_agent.models import Counts
from trio_agent.testing import ScriptedModel, Turn, check_promises, sweep

from ..models.strict import SERVERS, Strict
from ..stores.support import MemoryStore
from ..support import Rig, Seen, call

SAMPLE = Path(__file__).parents[1] / "stores" / "samples" / "format-2-withheld.json"


def image(name, size=1):
    return Attachment(b"\x89PNG\r\n\x1a\n" + name.encode() * size, "image/png", name=name)


GOOD, BAD, LARGE = image("good"), image("bad"), image("large", 99)


def files(request):
    parts = [part for message in request.messages for part in message.parts]
    nested = [file for part in parts if isinstance(part, ToolResult) for file in part.attachments]
    return [part.name for part in parts + nested if isinstance(part, Attachment)]


def too_tall(names):
    return ModelError("the image is too tall", status=400) if "bad" in names else None


class Picky(ScriptedModel):
    """Raises what `refusal` makes of the names of the files in a request."""

    def __init__(self, *turns, refusal=too_tall):
        super().__init__(turns or [Turn(text="seen")] * 9)
        self.refusal, self.sent = refusal, []

    async def stream(self, request, emit):
        self.sent.append(files(request))
        await trio.lowlevel.checkpoint()
        if error := self.refusal(self.sent[-1]):
            raise error
        await super().stream(request, emit)


def screenshots(*attached):
    async def screenshot():
        return ["The page.", *attached]

    return tool(screenshot)


@pytest.mark.parametrize("source", ["prompt", "tool"])
async def test_only_the_refused_file_is_withheld_and_everyone_is_told(
    source, caplog, autojump_clock
):
    attached, seen, store = [GOOD, BAD, LARGE], Seen(), MemoryStore()
    turns = [Turn(calls=[call("a", "screenshot")])] * (source == "tool") + [Turn(text="seen")] * 2
    model = Picky(*turns)
    agent = Agent(model, tools=[screenshots(*attached)], observers=[seen], retries=0)
    prompt = ["Look.", *attached] if source == "prompt" else "Look."
    result = await agent.run(prompt, conversation := await store.load("chat"))
    assert (result.text, model.sent[-1]) == ("seen", ["good", "large"])
    assert "The file bad is withheld" in repr(model.requests[-1].messages)
    [told] = seen.of(events.AttachmentWithheld)
    assert (told.name, told.media_type, told.error.status) == ("bad", "image/png", 400)
    assert "no longer gets bad, because the image is too tall" in caplog.text
    check_promises(seen, conversation, result=result, requests=len(model.sent))

    before, loaded = len(model.sent), await store.load("chat")
    await agent.run("And now?", loaded)
    assert model.sent[before:] == [["good", "large"]]
    assert model.requests[-1].messages[:-2] == model.requests[-2].messages
    assert files(loaded) == ["good", "bad", "large"]  # People still see it.


@pytest.mark.parametrize(
    ("message", "status", "kept"),
    [
        ("Request contains an invalid argument.", 400, ["old"]),
        ("Could not process image", None, ["old", "good"]),
        ("image input is not supported", 500, ["old", "good"]),
        ("too many images", 400, ["good", "bad"]),
        ("an HTML page", 413, ["good", "bad"]),
    ],
)
async def test_what_the_refusal_says_guides_the_guess(message, status, kept, autojump_clock):
    def refusal(names):
        if len(names) > 2 or ("bad" in names and "bad" not in kept):
            return ModelError(message, status=status, retryable=status == 500)

    agent = Agent(model := Picky(refusal=refusal))
    await agent.run([image("old")], conversation := Conversation())
    await agent.run([GOOD, BAD], conversation)
    assert model.sent[-1] == kept


async def test_a_new_provider_that_takes_no_files_at_all(autojump_clock):
    await Agent(Picky()).run([GOOD, LARGE], conversation := Conversation())
    blind = Picky(refusal=lambda names: names != ["notes"] and ModelError("no images", status=404))
    many = [image(str(n)) for n in range(30)]
    text = Attachment(b"notes", "text/plain", name="notes")
    assert (await Agent(blind).run([*many, text], conversation)).text == "seen"
    assert len(blind.sent) <= 12


@pytest.mark.parametrize(
    ("error", "requests"),
    [
        (ModelError("unknown parameter", status=400), 2),
        (ModelError("this image model is retired", status=404), 2),
        (ModelError("down", status=503), 1),
        (ModelError("see our documentation on provisioning", status=404), 1),
        (ModelError("cannot process an image now", status=503, retryable=True), 1),
        (ModelError("the image service has crashed", status=500, retryable=True), 1),
        (ModelError("could not reach it: Too many open files", retryable=True), 1),
        (AuthenticationFailed("no access to images", status=403), 1),
        (RateLimited("too many images per minute", status=429), 1),
        (ContextOverflow("too long", status=400), 1),
    ],
)
async def test_an_error_that_is_not_about_the_file_costs_no_file(error, requests, autojump_clock):
    model, conversation = Picky(refusal=lambda names: error), Conversation()
    with pytest.raises(type(error)):
        await Agent(model, retries=0).run([GOOD], conversation)
    assert len(model.sent) == requests
    await Agent(model := Picky()).run("Again.", conversation)
    assert model.sent == [["good"]]


@pytest.mark.parametrize(
    "error", [ModelError("string too long", status=400), ModelError("an HTML page", status=413)]
)
async def test_a_text_file_that_is_too_large(error, autojump_clock):
    texts = [Attachment(b"x" * size, "text/plain", name=str(size)) for size in (1, 999)]
    model = Picky(refusal=lambda names: "999" in names and error)
    await Agent(model).run([*texts, GOOD])
    assert model.sent[-1] == ["1", "good"]


async def test_counts_that_come_before_the_refusal_do_not_hide_it(autojump_clock):
    class Counting(Picky):
        async def stream(self, request, emit):
            await emit(Counts(input_tokens=5))
            await super().stream(request, emit)

    await Agent(model := Counting()).run([GOOD, BAD], conversation := Conversation())
    await Agent(model).run("Again.", conversation)
    assert model.sent[-2:] == [["good"]] * 2


async def test_the_same_file_may_be_offered_again(autojump_clock):
    await Agent(Picky()).run([BAD], conversation := Conversation())
    await Agent(model := Picky(refusal=lambda names: None)).run([BAD], conversation)
    assert model.sent == [["bad"]]


@pytest.mark.parametrize("nested", [False, True])
@sweep(seeds=[0])
async def test_a_stop_anywhere_leaves_a_conversation_that_goes_on(race, nested):
    seen, store = Seen(), MemoryStore()
    model = Picky(Turn(calls=[call("a", "screenshot")]), Turn(text="seen"))
    agent = Agent(model, tools=[screenshots(GOOD, BAD)], observers=[seen])
    if nested:
        turns = Turn(calls=[call("h", "agent", prompt="Look.")]), Turn()
        agent = Rig(*turns, tools=[agent.as_tool(description="")]).agent
    conversation = await store.load("chat")
    with race.cancel_scope():
        await agent.run("Look.", conversation)
    if not nested:
        check_promises(seen, conversation, requests=len(model.sent))
    withheld = [json.loads(record) for record in store.records["chat"] if "withheld" in record]
    assert [record["v"] for record in withheld] == [2] * len(seen.of(events.AttachmentWithheld))
    assert all('"v":1' in record for record in store.records["chat"] if "withheld" not in record)
    assert (await Agent(Picky()).run("Go on.", await store.load("chat"))).text == "seen"


@pytest.mark.parametrize("server", SERVERS)
async def test_the_frozen_sample_opens_and_providers_accept_it(server):
    """Every later release has to pass this with the sample as it is."""
    conversation, strict = Conversation.from_json(SAMPLE.read_text()), Strict(server)
    assert files(conversation) == ["bad", "good", "bad"]
    await Agent(strict.model).run("Go on.", conversation)
    assert strict.requests[0].content.count(b"The file bad is withheld") == 2


@pytest.mark.parametrize(
    ("count", "size", "kept"), [(25, 1, 20), (3, 8 << 20, 2), (1, 21 << 20, 0)]
)
async def test_what_a_tool_attaches_is_bounded(count, size, kept, autojump_clock):
    attached = [image(chr(ord("a") + n), size) for n in range(count)]
    rig = Rig(Turn(calls=[call("a", "screenshot")]), Turn(), tools=[screenshots(*attached)])
    await rig.agent.run("Look.", conversation := Conversation())
    result = conversation.tool_results["a"]
    assert (result.status, len(result.attachments)) == ("ok", kept)
    assert result.output.endswith(", ".join(file.name for file in attached[kept:]) + "]")
