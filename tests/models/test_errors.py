"""The ways a server says no, and answers that are no event stream."""

import datetime
import email.utils
import json
import re

import httpx
import pytest

from trio_agent import ModelError
from trio_agent.errors import AuthenticationFailed, ContextOverflow, RateLimited, StreamTruncated
from trio_agent.models import OpenAIChat, OpenAIResponses

from ..support import assert_can_go_on
from .support import Exchange, Mock, delta, pieces, sse
from .test_streams import KINDS, calling, response, saying

PAGE = "<!DOCTYPE html>\n<html><head><title>Sign\n in</title></head>\n\n<body>...</body></html>"


def error(message="why", **fields):
    return {"error": {"message": message, **fields}}


async def failure(answer, **options):
    return (await Exchange.run(Mock(answer, **options).model)).error


@pytest.mark.parametrize(
    "body",
    [
        error(type="invalid_request_error", code=None),
        error(code=400),
        {"type": "error", **error()},
        {"detail": "why"},
        {"code": "Client specified an invalid argument", "error": "why"},
        {"error": "Bad Request", "message": "why"},
        [error()],
        {"object": "error", "message": {"detail": [{"msg": "why"}, {"msg": "and why"}]}},
        error("Provider returned error", metadata={"raw": json.dumps(error())}),
    ],
)
async def test_the_message_is_found_in_any_body(body):
    headers = {"content-type": "application/octet-stream"}
    caught = await failure(httpx.Response(422, headers=headers, content=json.dumps(body)))
    assert (type(caught), caught.status, caught.retryable) == (ModelError, 422, False)
    assert "why" in str(caught)


@pytest.mark.parametrize(
    ("status", "body", "kind", "retryable"),
    [
        (401, {"detail": "Unauthorized"}, AuthenticationFailed, False),
        (403, error(), AuthenticationFailed, False),
        (400, {"error": "Incorrect API key provided: ab***"}, AuthenticationFailed, False),
        (400, [error("API key not valid.")], AuthenticationFailed, False),
        (429, error(), RateLimited, True),
        (429, error(code="insufficient_quota"), RateLimited, False),
        (400, error(code="context_length_exceeded"), ContextOverflow, False),
        (429, error(code="context_length_exceeded"), ContextOverflow, False),
        (400, error("prompt is too long: 9 tokens > 8 maximum"), ContextOverflow, False),
        (400, error("input length and `max_tokens` exceed context limit"), ContextOverflow, False),
        (400, {"message": "This model's maximum context length is 8"}, ContextOverflow, False),
        (400, {"error": "prompt too long; exceeded by 1"}, ContextOverflow, False),
        (400, error(type="too_many_prompt_tokens"), ContextOverflow, False),
        (500, error(type="exceed_context_size_error"), ContextOverflow, False),
        (400, [error("The input token count (9) exceeds the maximum")], ContextOverflow, False),
        *((status, error(), ModelError, True) for status in (408, 409, 500, 503, 529)),
        *((status, error(), ModelError, False) for status in (400, 402, 404, 413)),
    ],
)
async def test_the_type_of_a_refusal(status, body, kind, retryable):
    caught = await failure(httpx.Response(status, json=body))
    assert (type(caught), caught.status, caught.retryable) == (kind, status, retryable)


@pytest.mark.parametrize(("status", "value"), [(400, "true"), (503, "false"), (429, "false")])
async def test_x_should_retry_overrides(status, value):
    caught = await failure(httpx.Response(status, headers={"X-Should-Retry": value}))
    assert caught.retryable == (value == "true")


@pytest.mark.parametrize(
    ("milliseconds", "value", "seconds"),
    [
        ("", "3", 3),
        ("", "0.25", 0.25),
        ("1500", "9", 1.5),
        ("0", "1", 1),
        ("soon", "1", 1),
        *(("", value, None) for value in ("", "0", "-1", "nan", "inf", "soon")),
        ("", "Wed, 21 Oct 2015 07:28:00 GMT", None),
        ("", "Wed, 99 Oct 99999999999999999999 07:28:00 GMT", None),
    ],
)
async def test_retry_after(milliseconds, value, seconds):
    headers = {"retry-after-ms": milliseconds, "Retry-After": value}
    assert (await failure(httpx.Response(429, headers=headers))).retry_after == seconds


@pytest.mark.parametrize("form", [lambda t: email.utils.format_datetime(t, True), "{:%c}".format])
async def test_retry_after_as_a_date(form):
    when = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
    caught = await failure(httpx.Response(429, headers={"retry-after": form(when)}))
    assert caught.retry_after == pytest.approx(86400, abs=600)


IN_STREAM = [
    (b"event: error\n" + sse(error(code="tool_use_failed")), ModelError, False),
    (b"event: error\n" + sse("why"), ModelError, False),
    (sse({"choices": [], **error(code=502)}), ModelError, True),
    (sse({"type": "error", **error(type="overloaded_error")}), ModelError, True),
    (sse({"type": "error", **error(type="rate_limit_error")}), RateLimited, True),
    (sse({"type": "error", **error(type="authentication_error")}), AuthenticationFailed, False),
    (sse({"type": "error", **error(code="context_length_exceeded")}), ContextOverflow, False),
    (sse({"type": "error", "code": "server_error", "message": "why"}), ModelError, True),
    (sse([error(code=429)]), RateLimited, True),
]


@pytest.mark.parametrize(
    ("kind", "event", "error_type", "retryable"),
    [
        *((kind, *case) for kind in KINDS for case in IN_STREAM),
        (OpenAIChat, sse(delta("length"), error(), "[DONE]"), ModelError, False),
        (OpenAIChat, sse({"choices": [error(code=503)]}), ModelError, True),
        (OpenAIResponses, sse(response("failed", **error(code="server_error"))), ModelError, True),
    ],
)
async def test_an_error_inside_the_stream(kind, event, error_type, retryable):
    body = sse(*saying(kind, "So far")[:2], *calling(kind, "{}")[:2]) + event
    exchange = await Exchange.run(Mock(body, kind=kind).model)
    assert (type(exchange.error), exchange.error.retryable) == (error_type, retryable)
    assert str(exchange.error).endswith(": why")
    assert (exchange.result.text, exchange.calls) == ("So far", [])
    await assert_can_go_on(exchange.conversation)


async def test_a_finish_reason_that_is_a_failure():
    caught = await failure(sse(*calling(OpenAIChat, "{}")[:-1], delta("error"), "[DONE]"))
    assert (type(caught), caught.retryable) == (ModelError, True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, PAGE, "HTML page titled 'Sign in', not an event stream. Check base_url"),
        (502, PAGE, "502: an HTML page titled 'Sign in'"),
        (200, "database is down", "database is down, not an event stream"),
        (200, json.dumps({"choices": [{"message": {"content": "Hi"}}]}), "plain JSON"),
        (200, json.dumps({"error": None, "output": []}, indent=2), "plain JSON"),
        (200, json.dumps(error()), "reported an error: why"),
        (200, json.dumps([error()]), "reported an error: why"),
        (200, f": working\n\n{json.dumps(error())}", "reported an error: why"),
        (200, "data: {oops\n\n", "malformed event"),
        (404, "404 page not found", "Check base_url: the request went to http://model.test/v1/"),
        (500, "", "500: an empty body"),
    ],
)
async def test_what_is_no_event_stream_is_named(kind, status, body, cause):
    split = pieces([bytes([byte]) for byte in body.encode()])
    caught = await failure(httpx.Response(status, content=split), kind=kind)
    assert (type(caught), caught.retryable) == (ModelError, status >= 500)
    assert cause in str(caught)


async def test_a_404_blames_the_url_only_if_it_may_be_at_fault():
    missing = httpx.Response(404, json={"detail": "Not Found"})
    assert "need /v1" in str(await failure(missing, base_url="http://model.test/api"))
    unknown = httpx.Response(404, json=error("The model `m` does not exist"))
    assert "base_url" not in str(await failure(unknown))


@pytest.mark.parametrize("body", [b"", b"\n", b": waiting\n\n: wait", b"d", b"id: 1\n", b"retry"])
async def test_a_stream_that_ends_before_its_first_event_is_truncated(body):
    assert isinstance(await failure(body), StreamTruncated)


async def test_an_error_body_that_never_ends_still_gives_its_status(autojump_clock):
    caught = await failure(httpx.Response(429, content=pieces([b"slow down", 10**6])))
    assert isinstance(caught, RateLimited)
    assert "slow down" in str(caught)


OVERFLOWS = [
    "Input is too long for requested model.",
    "Invalid request: Your request exceeded model token limit: 8 (requested: 9)",
    "Prompt exceeds max length",
    "Range of input length should be [1, 8]",
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8.",
    "Input validation error: `inputs` must have less than 8 tokens. Given: 9",
    "Please reduce the length of the messages or completion.",
    "This model's maximum prompt length is 8 but the request contains 9 tokens.",
    "The input (9 tokens) is longer than the model can take (8 tokens).",
    "prompt token count of 9 exceeds the limit of 8",
    "Prompt contains 9 tokens, too large for model with 8 maximum",
    "Trying to keep the first 9 tokens when context overflows.",
    "Input tokens exceed the configured limit of 8 tokens.",
    "too many tokens: total number of tokens in the prompt cannot exceed 8",
    "Requested token count exceeds the model's limit. You requested a total of 9 tokens",
    "The conversation is too long.",
    "The input (messages and tools) has 9 tokens, which exceeds the limit of 8",
]
OTHER_LIMITS = [
    "Request too large for m on tokens per minute (TPM): Limit 8, Requested 9.",
    "This request would exceed your rate limit of 8 input tokens per minute.",
    "Too many tokens, please wait before trying again.",
    "This request requires more credits, or fewer max_tokens.",
    "max_tokens: 9 > 8, which is the maximum allowed number of output tokens",
    "Invalid request: max_tokens is too large: 9. This model supports at most 8 completion tokens.",
    "The request's max_completion_tokens must be less than or equal to 8",
    "Invalid 'input[3].call_id': string too long. Expected a string with maximum length 64.",
    "Invalid 'messages': array too long. Expected an array with maximum length 8.",
    "messages.1.content.0.image.source.base64: image exceeds 5 MB maximum",
    "Request exceeds the maximum allowed number of bytes.",
    "failed to fetch access token: context deadline exceeded",
    "Too many concurrent requests for this token. Please reduce your request rate.",
    "Too many requests. Total tokens/min exceeded.",
    "The request took too long.",
    "The model no longer exists. Send the request to another, with more than 0 parameters.",
]


@pytest.mark.parametrize("status", [400, 413, 422, 429, 500])
async def test_an_overflow_is_known_by_what_it_says(status):
    async def overflows(message):
        body = error(message, type="invalid_request_error")
        return isinstance(await failure(httpx.Response(status, json=body)), ContextOverflow)

    # Under a status that is retried, only a message that names the prompt itself counts.
    expected = [m for m in OVERFLOWS if status < 429 or re.search("(?i)prompt|input", m)]
    assert [message for message in OVERFLOWS + OTHER_LIMITS if await overflows(message)] == expected


@pytest.mark.parametrize(
    ("body", "retryable"),
    [
        (error(details={"error_code": "enforced_spend_limit_reached"}), False),
        (error("You have reached your API usage limits"), False),
        (error("Budget has been exceeded! Current cost: 9", type="budget_exceeded"), False),
        (error("Insufficient balance. Please recharge."), False),
        (error("Your team has used all available credits."), False),
        (error(code="billing_hard_limit_reached"), False),
        (error("Your per-minute token budget is exhausted. Retry in 2s"), True),
        (error("60 requests per minute reached. Upgrade to a monthly plan."), True),
        (error("Rate limit reached. Add a payment method at /account/billing."), True),
        (error("You exceeded your current quota, check your billing details. Retry in 9s."), True),
    ],
)
async def test_a_spent_budget_is_not_retried(body, retryable):
    for answer in (httpx.Response(429, json=body), sse({"status_code": 429, **body})):
        caught = await failure(answer)
        assert (type(caught), caught.retryable) == (RateLimited, retryable)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("line", [json.dumps(error()), '{"code": 400, "message": "why"}', "why"])
@pytest.mark.parametrize("end", [b"\n", b"\r\n\r\n", b"\n\ndata: [DONE]\n\n"])
async def test_a_line_that_begins_with_error(kind, line, end):
    body = sse(*saying(kind, "So far")[:2]) + b"error: " + line.encode() + end
    assert str(await failure(body, kind=kind)).endswith("reported an error: why")
