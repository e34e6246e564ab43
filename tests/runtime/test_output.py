import datetime

import attrs
import pytest

from trio_agent import Conversation, Limits
from trio_agent.errors import InvalidOutput, UsageError
from trio_agent.testing import Turn, check_promises, sweep

from ..support import Rig, assert_can_go_on, call


@attrs.frozen
class Trip:
    city: str
    day: datetime.date


TRIP = Trip("Oslo", datetime.date(2030, 1, 2))
RIGHT, WRONG = '{"city": "Oslo", "day": "2030-01-02"}', '{"city": "Oslo", "day": "soon"}'


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (Trip, RIGHT, TRIP),
        (Trip, f"```json\n{RIGHT}\n```\n", TRIP),
        (Trip, f"Here it is:\n```json\n{RIGHT}\n```\nEnjoy!", TRIP),
        (Trip, f'It is 5" long:\r\n````JSON\r\n{RIGHT}\r\n````', TRIP),
        (Trip, f'Run\n```sh\necho "hi\n```\nnot ```{WRONG}``` but\n```\n{RIGHT}\n```', TRIP),
        (str, 'So:\n```json\n{"value": "a ```b``` \\"c"}\n```', 'a ```b``` "c'),
        (Trip, f"Use ``` for code.\n``` json\n{RIGHT}\n``` Done.", TRIP),
        (Trip, f"So:\n~~~\n{RIGHT}\n~~~\nSet\n```json\n{{}}\n```", TRIP),
        (Trip, f"It is ```json {RIGHT}``` I think.", TRIP),
        (list[Trip], f'{{"value": [{RIGHT}]}}', [TRIP]),
        (bool, '{"value": false}', False),
    ],
)
async def test_the_answer_is_structured(kind, text, expected):
    rig = Rig(Turn(text="Looking.", calls=[call("a")]), Turn(text=text))
    assert (await rig.agent.run("hi", output=kind)).output == expected
    assert rig.model.requests[0].output_schema["type"] == "object"


async def test_a_correction_names_what_is_wrong():
    rig = Rig(Turn(text="Oslo!"), Turn(text=WRONG), Turn(text=RIGHT))
    assert (await rig.agent.run("hi", output=Trip)).output == TRIP
    assert "not valid JSON" in rig.model.requests[1].messages[-1].text
    assert "day" in rig.model.requests[2].messages[-1].text


@pytest.mark.parametrize(
    ("turn", "corrections", "requests", "cause"),
    [
        (Turn(text=WRONG), 2, 3, "day"),
        (Turn(), 0, 1, "JSON"),
        (Turn(text=f"Like\n```\n{RIGHT}\n```\nso:\n```\n{WRONG}\n```"), 0, 1, "day"),
        (Turn(text=f"Like\n```\n{RIGHT}\n```\n{WRONG}"), 0, 1, "day"),
        (Turn(text="```\n" + '\\"' * 500_000), 0, 1, "JSON"),
        (Turn(text=f"Either\n```\n{RIGHT}\n```\nor\n```\n{RIGHT}\n```"), 0, 1, "2 blocks"),
        (Turn(text=f"So:\n```json\n{WRONG}\n```"), 0, 1, "day"),
        (Turn(text=RIGHT.replace("{", '{"city": "Rome", ')), 0, 1, "more than once"),
        (Turn(text=RIGHT[:9], finish_reason="length"), 2, 1, "length"),
        (Turn(text="No.", finish_reason="refusal"), 2, 1, "refusal"),
    ],
)
async def test_corrections_are_bounded(turn, corrections, requests, cause):
    rig = Rig(*[turn] * 9, limits=Limits(corrections=corrections))
    with pytest.raises(InvalidOutput, match=cause):
        await rig.agent.run("hi", conversation := Conversation(), output=Trip)
    assert (len(rig.model.requests), rig.seen[-1].reason) == (requests, "failed")
    await assert_can_go_on(conversation)


def test_an_unsupported_type_is_refused_at_once():
    with pytest.raises(UsageError, match="output"):
        Rig().agent.reply("hi", output=complex)


@sweep
async def test_there_is_an_output_exactly_when_the_reply_completed(race):
    rig, conversation = Rig(Turn(text=[WRONG]), Turn(text=[RIGHT])), Conversation()
    with race.cancel_scope():
        async with rig.agent.reply("hi", conversation, output=Trip) as reply:
            await reply.wait()
    assert reply.result.output == (TRIP if reply.result.reason == "completed" else None)
    check_promises(rig.seen, conversation, result=reply.result)
    await assert_can_go_on(conversation)
