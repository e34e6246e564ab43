"""Whatever comes, the next request fits."""

from pathlib import Path

import pytest

from trio_agent import Agent, Attachment, Compaction, Conversation, Usage, events
from trio_agent.errors import ContextOverflow, UsageError
from trio_agent.testing import ScriptedModel, Turn, check_promises

from ...models.strict import Strict, answer, calling, refusal
from ...support import Rig, call
from . import Windowed, compactions, reader, text_of


@pytest.mark.parametrize("counts", [True, False])
async def test_a_long_reply_is_never_refused_and_seldom_changes_its_prefix(counts, autojump_clock):
    model = Windowed(8000, rounds=200, counts=counts)
    agent, seen = reader(model, 8000, size=1500)
    result = await agent.run("Read them all.", conversation := Conversation())
    assert (result.text, model.refused) == ("Done.", [])
    assert 0 < len(model.summaries) < model.prefix_changes == len(compactions(seen)) < 200 / 4
    assert all(each.after < 4000 < each.before for each in compactions(seen))
    assert all("word " * 300 in result.output for result in conversation.tool_results.values())
    assert len(conversation.messages) == 402
    check_promises(seen, conversation, result=result, requests=model.attempts)

    loaded = Conversation.from_json(conversation.to_json())
    for each in (conversation, loaded):
        await agent.run("And now?", each)
    assert model.requests[-1] == model.requests[-2]


async def test_stubs_come_first_and_cost_no_request(autojump_clock):
    model = Windowed(4000, rounds=8)
    agent, seen = reader(model, 4000)
    await agent.run(["Read.", Attachment(b"notes " * 99, "text/plain", name="notes.txt")])
    assert (model.summaries, [each.summarised for each in compactions(seen)]) == ([], [False])
    sent = text_of(model.requests[-1])
    assert "notes.txt is removed" in sent
    assert "bytes is removed" in sent
    assert "file 7: " + "word " * 400 in sent


@pytest.mark.parametrize("bytes_per_token", [1.2, 3, 6])
async def test_the_providers_counts_correct_the_estimate(bytes_per_token, autojump_clock):
    model = Windowed(16_000, rounds=60, bytes_per_token=bytes_per_token)
    agent, seen = reader(model, 16_000, max_output_tokens=6000)
    await agent.run("Read.")
    assert model.refused == []
    assert 8000 < max(map(model.tokens, model.requests)) <= 10_000
    last = seen.of(events.RequestStarted)[-1]
    assert (last.window, last.tokens) == (
        16_000,
        pytest.approx(model.tokens(model.requests[-1]), 0.1),
    )


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize("told", [None, 1_000_000])
@pytest.mark.parametrize("wording", ["maximum context length is {window}", "too long"])
async def test_an_overflow_teaches_the_window(wording, told, counts, autojump_clock):
    model = Windowed(4000, rounds=40, wording=wording, counts=counts)
    await reader(model, told)[0].run("Read.")
    model.turns = Windowed(4000, rounds=40).turns
    await reader(model, told)[0].run("Read, in another conversation.")
    # Without the provider's word or its counts, our guess holds for one conversation only.
    assert len(model.refused) == (1 if counts or "{window}" in wording else 2)


async def test_one_dense_prompt_does_not_shrink_the_window_for_everyone(autojump_clock):
    model = Windowed(8000, wording="too long", bytes_per_token=1)
    agent, seen = reader(model, 8000)
    await agent.run("x" * 12_000)
    await agent.run("Another conversation.")
    assert seen.of(events.RequestStarted)[-1].window == 8000


async def test_a_small_window_with_long_instructions_goes_on(autojump_clock):
    model = Windowed(4096, turns=[Turn(text="word " * 40)] * 40, summary=Turn(text="word " * 999))
    agent, _ = reader(model, 4096, instructions="word " * 1100, max_output_tokens=2048)
    conversation = Conversation()
    for _ in range(40):
        assert (await agent.run("word " * 30, conversation)).reason == "completed"


@pytest.mark.parametrize(
    "wording",
    [
        "This model's maximum context length is 4000 tokens. However, you requested 5123 tokens",
        "prompt is too long: 5123 tokens > 4000 maximum",
        "input length and `max_tokens` exceed context limit: 3123 + 2000 > 4000, decrease it",
        "The input token count (5123) exceeds the maximum number of tokens allowed (4000).",
        "request (5123 tokens) exceeds the available context size (4000 tokens), try increasing it",
        "Prompt contains 5123 tokens, too large for model with 4000 maximum context length",
        "This model's maximum prompt length is 4000 but the request contains 5123 tokens.",
        "Input tokens exceed the configured limit of 4,000 tokens. Yours resulted in 5,123 tokens.",
        "The model's context length is only 4000 tokens, so the maximum input length is 3123",
        "max_tokens (1123) exceeds what is left of the window of 4000",
        "the model is loaded with context length of only 4000 tokens, and 5123 is too many",
    ],
)
async def test_the_window_is_read_from_the_servers_words(wording, autojump_clock):
    agent, seen = reader(Windowed(4000, rounds=9, wording=f"the server answered 400: {wording}"))
    await agent.run("Read.")
    assert seen.of(events.RequestStarted)[-1].window == 4000


@pytest.mark.parametrize("told", [4000, None])
@pytest.mark.parametrize("wording", ["maximum context length is {window}", "too long"])
@pytest.mark.parametrize("what", ["prompt", "file", "result", "batch", "many calls"])
async def test_what_is_too_large_alone_is_clipped_and_marked(what, wording, told, autojump_clock):
    large = "start " + "word " * 20_000 + "end"
    prompt = {"prompt": large, "file": ["See", Attachment(large.encode(), "text/plain")]}
    count = {"result": 1, "batch": 9, "many calls": 300}.get(what, 0)
    calls = [call(f"c{n}", "read") for n in range(count)]
    model = Windowed(4000, wording=wording, turns=[Turn(calls=calls)] if calls else [])
    agent, seen = reader(model, told, size=100_000 // (count or 1))
    conversation = Conversation()
    assert (await agent.run(prompt.get(what, "Read."), conversation)).text == "Done."
    last = compactions(seen)[-1]
    assert last.summarised if what == "many calls" else last.clipped
    assert "bytes omitted" in text_of((model.summaries or model.requests)[-1]) + text_of(
        model.requests[-1]
    )
    assert not (told and model.refused)
    assert len(conversation.to_json()) > 100_000
    assert (await agent.run("And now?", conversation)).text == "Done."


async def test_a_large_prompt_that_fits_is_not_clipped(autojump_clock):
    model = Windowed(4000, rounds=5)
    agent, _ = reader(model, 4000)
    await agent.run("Read.", conversation := Conversation())
    await agent.run(prompt := "word " * 1900, conversation)
    assert (model.requests[-1].messages[-1].text, model.refused) == (prompt, [])


@pytest.mark.parametrize("told", [1000, None])
@pytest.mark.parametrize("wording", ["maximum context length is {window}", "too long"])
async def test_instructions_that_do_not_fit_are_named(told, wording, autojump_clock):
    model = Windowed(1000, wording=wording)
    agent, seen = reader(model, told, instructions="word " * 1000)
    with pytest.raises(ContextOverflow, match="instructions and the tools alone"):
        await agent.run("Hi")
    assert (compactions(seen), len(model.refused)) == ([], 0 if told else 1)


async def test_a_server_that_always_overflows_is_given_up_on(autojump_clock):
    await reader(Windowed(99_999, rounds=20))[0].run("Read.", conversation := Conversation())
    model = Windowed(0, wording="too long")
    with pytest.raises(ContextOverflow, match="in vain"):
        await reader(model)[0].run("And now?", conversation)
    assert len([each for each in model.refused if each.tools]) <= 6


async def test_without_compaction_nothing_changes_and_the_error_names_it(autojump_clock):
    model = Windowed(4000, rounds=20)
    agent, _ = reader(model)
    conversation = Conversation()
    for _ in range(2):
        with pytest.raises(ContextOverflow, match=r"Agent\(compaction=Compaction.*4000 tokens"):
            await Agent(model, tools=agent.tools).run("Read.", conversation)
    assert '"v": 2' not in conversation.to_json()
    assert (
        await agent.run("Go on.", Conversation.from_json(conversation.to_json()))
    ).text == "Done."


async def test_a_conversation_that_overflowed_in_format_1_goes_on(autojump_clock):
    sample = Path(__file__).parents[2] / "stores/samples/format-1-overflowed.json"
    model = Windowed(4000)
    await reader(model)[0].run("Go on.", Conversation.from_json(sample.read_bytes()))
    assert "Read all the files" in text_of(model.requests[-1])


@pytest.mark.parametrize(("reported", "warnings"), [(2048, 1), (9000, 0)])
async def test_a_server_that_cuts_the_prompt_gets_one_warning(reported, warnings, caplog):
    agent = Agent(ScriptedModel([Turn(usage=Usage(input_tokens=reported))] * 2))
    for _ in range(2):
        await agent.run("word " * 8000)
    assert caplog.text.count("silently cutting") == warnings


async def test_such_a_count_does_not_blind_us(autojump_clock):
    cut = Usage(input_tokens=300)
    model = ScriptedModel([*(Turn(calls=[call("", "read")], usage=cut) for _ in range(9)), Turn()])
    agent, seen = reader(model, 4000)
    await agent.run("Read.")
    assert compactions(seen)


@pytest.mark.parametrize("server", ["mistral", "anthropic", "openai responses"])
async def test_every_protocol_takes_a_compacted_history(server, autojump_clock):
    calls = iter(range(40))

    def respond(body):
        mock.responses.append(respond)
        if len(str(body)) > 12_000:
            return refusal("prompt is too long")
        if "<transcript>" in str(body) or (n := next(calls, None)) is None:
            return answer(type(mock.model))
        return calling(server, [(f"c{n}", "read", "{}")], words="word " * 40)

    mock = Strict(server, respond)
    agent, seen = reader(mock.model)
    await agent.run("Read.", conversation := Conversation())
    await agent.compact(conversation)
    await agent.run("And now?", conversation)
    assert (mock.broken, any(each.summarised for each in compactions(seen))) == ([], True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Compaction(0),
        lambda: Compaction("8k"),
        lambda: Compaction(model="gpt"),
        lambda: Rig(compaction=True),
    ],
)
def test_a_bad_setting_is_refused(make):
    with pytest.raises(UsageError):
        make()
