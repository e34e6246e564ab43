"""Servers that refuse a request which breaks one of its protocol's known rules.

The rules come from what providers document and what their users report, not from our encoders.
A check yields the name of each rule that a body breaks.
"""

import hashlib
import itertools
import json
import re

import httpx

from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses

from .support import Mock, delta, fragment, sse


def fits(pattern, text):
    return isinstance(text, str) and re.fullmatch(pattern, text) is not None


def is_object(text):
    def refuse(constant):
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, parse_constant=refuse), dict)
    except (TypeError, ValueError):
        return False


def repeats(values):
    return len(set(values)) != len(values)


def of_type(kind, items):
    return [item for item in items if item.get("type") == kind]


def blocks(message):
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def broken(rules):
    return (name for name, is_broken in rules.items() if is_broken)


OPENAI_NAME = r"[A-Za-z0-9_-]{1,64}"

# The parts of Chat Completions that a server takes from a user, if they are not OpenAI's.
PARTS = {
    "deepseek": {"text", "image_url"},
    "gemini": {"text", "image_url"},
    "groq": {"text", "image_url"},
    "mistral": {"text", "image_url", "document_url"},
}


def has_bad_root(schemas):
    refused = {"anyOf", "oneOf", "allOf", "enum", "not"}
    return any(each.get("type") != "object" or refused & set(each) for each in schemas if each)


def chat(body, server):
    messages = body["messages"]
    ids = [call["id"] for message in messages for call in message.get("tool_calls") or []]
    roles = list(itertools.pairwise(message["role"] for message in messages))
    # llama.cpp renders the model's own template, which may be Mistral's.
    alternates = server in ("mistral", "llama.cpp")
    allowed = {"model", "messages", "stream", "tools", "tool_choice", "max_tokens", "temperature"}
    allowed |= {"response_format", "parallel_tool_calls", "reasoning_effort"}
    parts = {block["type"] for m in messages if m["role"] == "user" for block in blocks(m)}
    yield from broken(
        {
            "prefill": not messages or messages[-1]["role"] not in ("user", "tool"),
            "repeated id": repeats(ids),
            "id": not all(ids),
            "long id": server == "openai" and any(len(id) > 40 for id in ids),
            "id of nine": server == "mistral" and not all(fits("[A-Za-z0-9]{9}", i) for i in ids),
            "user after tool": alternates and ("tool", "user") in roles,
            "user after user": alternates and ("user", "user") in roles,
            "assistant after assistant": alternates and ("assistant", "assistant") in roles,
            "unknown field": server == "mistral" and set(body) - allowed,
            "max_tokens": server == "openai" and "max_tokens" in body,
            "part": parts - PARTS.get(server, {"text", "image_url", "file"}),
            "no vision": server == "deepseek"
            and "image_url" in parts
            and "flash" not in body.get("model", ""),
            "schema root": has_bad_root(
                tool["function"].get("parameters") for tool in body.get("tools", [])
            ),
            "choice without tools": "tool_choice" in body and not body.get("tools"),
            "name": not all(
                fits(OPENAI_NAME, t["function"]["name"]) for t in body.get("tools", [])
            ),
        }
    )
    owed = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] in owed:
                owed.remove(message["tool_call_id"])
            else:
                yield "result without call"
            if of_type("text", blocks(message)) != blocks(message):
                yield "result is not text"
            continue
        if owed:
            yield "call without result"
        owed = [call["id"] for call in message.get("tool_calls") or []]
        yield from chat_message(message, server)
    if owed:
        yield "call without result"
    if server == "deepseek":
        for _, turn in itertools.groupby(messages, lambda message: message["role"] == "user"):
            said = [message for message in turn if message["role"] == "assistant"]
            if any(m.get("tool_calls") for m in said) and not all(
                isinstance(m.get("reasoning_content"), str) for m in said
            ):
                yield "reasoning_content"


def chat_message(message, server):
    calls = message.get("tool_calls") or []
    google = calls[0].get("extra_content", {}).get("google", {}) if calls else {}
    extra = set(message) - {"role", "content", "tool_calls"}
    extra |= {key for call in calls for key in call} - {"id", "type", "function"}
    said = any(block["type"] != "text" or block["text"].strip() for block in blocks(message))
    return broken(
        {
            "no content": not calls and not said,
            "empty tool_calls": message.get("tool_calls") == [],
            "name": not all(fits(OPENAI_NAME, call["function"]["name"]) for call in calls),
            "arguments": not all(isinstance(c["function"]["arguments"], str) for c in calls),
            # The template gets them parsed.
            "malformed arguments": server == "llama.cpp"
            and not all(is_object(call["function"]["arguments"]) for call in calls),
            "thought_signature": server == "gemini"
            and calls
            and not google.get("thought_signature"),
            "unknown field": server == "mistral" and extra,
        }
    )


THINKING = ("thinking", "redacted_thinking")


def signature(body, before=None):
    """What Claude signs for a block that follows `before`, by default all the body's messages.

    That is the instructions, the tools, the messages, and the last thinking block among them.
    """
    before = body["messages"] if before is None else before
    content = [(message["role"], block) for message in before for block in blocks(message)]
    thoughts = [b.get("signature") or b.get("data") for _, b in content if b["type"] in THINKING]
    rest = [(role, block) for role, block in content if block["type"] not in THINKING]
    prefix, previous = (
        hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest()[:16]
        for each in ([body.get("system"), body.get("tools"), rest], thoughts[-1:])
    )
    return f"bound:{prefix}:{previous}"


def has_unbound_thinking(body):
    """Blocks may be left out from the start or from the end, but not from between others."""
    is_first = True
    for at, message in enumerate(body["messages"]):
        for block in blocks(message):
            signed = block.get("signature") or block.get("data") or ""
            if block["type"] in THINKING and signed.startswith("bound:"):
                expected = signature(body, body["messages"][:at])
                if signed != expected and not (is_first and signed[:22] == expected[:22]):
                    return True
                is_first = False
    return False


def server_tools(body, turns):
    """A server's call is answered in its own turn, or in the next if only results come between."""
    owed = {}
    for role, content in turns:
        if role == "user":
            if owed and of_type("tool_result", content) != content:
                yield "open server tool"
                return
            continue
        earlier = set(owed)
        for block in content:
            if block["type"] == "server_tool_use":
                owed[block["id"]] = block["name"]
            elif "tool_use_id" in block and not owed.pop(block["tool_use_id"], None):
                yield "server result without call"
        if earlier & set(owed):
            yield "open server tool"
        kinds = [block["type"] for block in content]
        if "fallback" in kinds and {*THINKING, "tool_use"} & set(kinds[: kinds.index("fallback")]):
            yield "before fallback"
    if "code_execution" in owed.values() and "container" not in body:
        yield "no sandbox"


def messages(body, server):
    # Consecutive messages of one role are merged, not refused.
    turns = [
        (role, [block for message in group for block in blocks(message)])
        for role, group in itertools.groupby(body["messages"], lambda message: message["role"])
    ]
    outer = [block for _, content in turns for block in content]
    inner = [block for result in of_type("tool_result", outer) for block in blocks(result)]
    system = blocks({"content": body.get("system")})
    calls, tools = of_type("tool_use", outer), body.get("tools", [])
    thinking = body.get("thinking", {})
    marks = sum("cache_control" in item for item in [body, *tools, *system, *outer, *inner])
    # The one reply that goes back last is one that the server paused, among its own tools.
    paused = turns and any(b["type"] in ("server_tool_use", "compaction") for b in turns[-1][1])
    model, forced = body.get("model", ""), body.get("tool_choice", {}).get("type")
    cited = [each for block in outer for each in block.get("citations", ())]
    yield from server_tools(body, turns)
    yield from broken(
        {
            "max_tokens": "max_tokens" not in body,
            "role": any(role not in ("user", "assistant") for role, _ in turns),
            "prefill": not turns or (turns[-1][0] != "user" and not paused),
            "no content": not all(message["content"] for message in body["messages"]),
            "blank text": any(not b["text"].strip() for b in of_type("text", outer + system))
            or any(not block["text"] for block in of_type("text", inner)),
            "id": not all(fits("[a-zA-Z0-9_-]+", call["id"]) for call in calls),
            "repeated id": repeats([call["id"] for call in calls]),
            "name": not all(fits("[A-Za-z0-9_-]{1,128}", item["name"]) for item in calls + tools),
            "repeated name": repeats([tool["name"] for tool in tools]),
            "arguments": not all(isinstance(call["input"], dict) for call in calls),
            "signature": not all(block.get("signature") for block in of_type("thinking", outer)),
            "prefix": has_unbound_thinking(body),
            "adaptive": "-4-5" in model and thinking.get("type") == "adaptive",
            "effort": "haiku-4-5" in model and "effort" in body.get("output_config", {}),
            "budget beside": thinking.get("type") == "enabled"
            and (forced in ("any", "tool") or body.get("temperature", 1) != 1),
            "cited file": any("file_id" in each for each in cited),
            "schema root": has_bad_root(tool.get("input_schema") for tool in tools),
            "cache marks": marks > 4,
            "budget": thinking.get("type") == "enabled"
            and not 1024 <= thinking["budget_tokens"] < body["max_tokens"],
            "choice without tools": "tool_choice" in body and not tools,
            "image type": not all(
                fits("image/(jpeg|png|gif|webp)", image["source"]["media_type"])
                for image in of_type("image", outer + inner)
            ),
        }
    )
    owed = set()
    for role, content in turns:
        kinds = [block["type"] for block in content]
        results = [block["tool_use_id"] for block in of_type("tool_result", content)]
        yield from broken(
            {
                "call without result": owed - set(results),
                "result without call": set(results) - owed or repeats(results),
                "user after tool": server == "llama.cpp" and results and "text" in kinds,
                "text before result": "tool_result" in kinds[len(results) :],
                "text after call": "tool_use" in kinds
                and "text" in kinds[kinds.index("tool_use") :],
                "trailing reasoning": role == "assistant"
                and kinds[-1:] in (["thinking"], ["redacted_thinking"]),
            }
        )
        owed = {call["id"] for call in of_type("tool_use", content)}
    if owed:
        yield "call without result"


def responses(body, server):
    items, tools = body["input"], body.get("tools", [])
    kinds = [item.get("role") or item["type"] for item in items]
    calls, functions = of_type("function_call", items), of_type("function", tools)
    ids = [call["call_id"] for call in calls]
    inputs = ("user", "system", "developer", "function_call_output", None)
    yield from broken(
        {
            "store": "store" not in body,
            "schema root": has_bad_root(tool.get("parameters") for tool in functions),
            "unanswered item": any(k in kinds for k in ("computer_call", "mcp_approval_request")),
            "strict": not all("strict" in tool for tool in functions),
            "prefill": not kinds or kinds[-1] not in inputs,
            "id": not all(ids),
            "repeated id": repeats(ids),
            "name": not all(fits(OPENAI_NAME, item["name"]) for item in calls + functions),
            "arguments": not all(isinstance(call["arguments"], str) for call in calls),
            "choice without tools": "tool_choice" in body and not tools,
        }
    )
    owed, reasoned = set(), False
    for item, kind, following in zip(items, kinds, [*kinds[1:], None], strict=False):
        reasoned = kind == "reasoning" or (reasoned and kind not in inputs)
        is_message = kind in ("user", "assistant")
        yield from broken(
            {
                "trailing reasoning": kind == "reasoning" and following in inputs,
                "user after tool": server == "llama.cpp"
                and (kind, following) == ("function_call_output", "user"),
                "not found": kind == "reasoning"
                and body.get("store") is False
                and "id" in item
                and not item.get("encrypted_content"),
                "call without reasoning": kind == "function_call" and "id" in item and not reasoned,
                "result without call": kind == "function_call_output"
                and item["call_id"] not in owed,
                "assistant shape": kind == "assistant"
                and not isinstance(item["content"], str)
                and not {"id", "status"} <= set(item),
                "message between calls": server == "deepseek" and is_message and owed,
                "no content": is_message
                and not any(block.get("text", "a file").strip() for block in blocks(item)),
            }
        )
        if kind == "function_call":
            owed.add(item["call_id"])
        elif kind == "function_call_output":
            owed.discard(item["call_id"])
    if owed:
        yield "call without result"


CHECKS = {OpenAIChat: chat, Anthropic: messages, OpenAIResponses: responses}

# A name's first word selects the server's own rules.
SERVERS = {
    "openai": (OpenAIChat, "https://api.openai.com/v1", "m"),
    "mistral": (OpenAIChat, "https://api.mistral.ai/v1", "m"),
    "deepseek": (OpenAIChat, "https://api.deepseek.com", "m"),
    "gemini": (OpenAIChat, "https://generativelanguage.googleapis.com/v1beta/openai", "m"),
    "groq": (OpenAIChat, "https://api.groq.com/openai/v1", "m"),
    "openrouter": (OpenAIChat, "https://openrouter.ai/api/v1", "m"),
    "llama.cpp": (OpenAIChat, "http://model.test/v1", "m"),
    "anthropic": (Anthropic, "https://api.anthropic.com", "m"),
    "llama.cpp messages": (Anthropic, "http://model.test", "Devstral-Small"),
    "openai responses": (OpenAIResponses, "https://api.openai.com/v1", "m"),
    "deepseek responses": (OpenAIResponses, "https://api.deepseek.com", "m"),
    "llama.cpp responses": (OpenAIResponses, "http://model.test/v1", "Devstral-Small"),
}


def faults(server, content):
    """The rules of `server` that these bytes break."""
    try:
        body = json.loads(content.decode())
        # Neither a lone surrogate, even escaped, nor NaN gets past a strict parser.
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return {"unencodable"}
    return set(CHECKS[SERVERS[server][0]](body, server.split()[0]))


def block(start, **deltas):
    """The events of one block of Anthropic's, given the pieces of each of its fields."""
    kinds = {"partial_json": "input_json"}
    return [
        {"type": "content_block_start", "content_block": start},
        *(
            {"type": "content_block_delta", "delta": {"type": f"{kinds.get(f, f)}_delta", f: piece}}
            for f, pieces in deltas.items()
            for piece in pieces
        ),
        {"type": "content_block_stop"},
    ]


def message(*content, stop="end_turn", usage=None, **more):
    return sse(
        {"type": "message_start", "message": {}},
        *({**event, "index": index} for index, events in enumerate(content) for event in events),
        {"type": "message_delta", "delta": {"stop_reason": stop, **more}, "usage": usage},
        {"type": "message_stop"},
    )


def item(whole, kind, *pieces):
    """The events of one item of Responses."""
    added = {key: whole[key] for key in ("type", "id", "call_id", "name") if key in whole}
    return [
        {"type": "response.output_item.added", "item": added},
        *({"type": f"response.{kind}.delta", "delta": piece} for piece in pieces),
        {"type": "response.output_item.done", "item": whole},
    ]


def response(*items):
    return sse(
        {"type": "response.created"},
        *({**event, "output_index": at} for at, events in enumerate(items) for event in events),
        {"type": "response.completed", "response": {"status": "completed"}},
    )


ARGUMENTS = '{"seconds": 1}'


def text(*pieces):
    return block({"type": "text", "text": ""}, text=pieces)


def tool_use(id, name="write", arguments=ARGUMENTS):
    start = {"type": "tool_use", "id": id, "name": name, "input": {}}
    return block(start, partial_json=[arguments[:5], arguments[5:]])


def said(*pieces):
    content = [{"type": "output_text", "text": "".join(pieces)}]
    whole = {"type": "message", "id": "msg_1", "phase": "commentary", "content": content}
    return item(whole, "output_text", *pieces)


def function_call(id, name="write", arguments=ARGUMENTS):
    whole = {"type": "function_call", "id": "fc_1", "call_id": id, "name": name}
    return item({**whole, "arguments": arguments}, "function_call_arguments", arguments)


def calling(server, calls, words="Calling."):
    """A response with these calls, each an id, a name and arguments."""
    kind = SERVERS[server][0]
    if kind is Anthropic:
        return message(text(words), *(tool_use(*each) for each in calls), stop="tool_use")
    if kind is OpenAIResponses:
        return response(said(words), *(function_call(*each) for each in calls))
    fragments = (fragment(index, *each) for index, each in enumerate(calls))
    return sse(delta(content=words), *fragments, delta("tool_calls"), "[DONE]")


def answer(kind, words="Hello"):
    if kind is Anthropic:
        return message(text(words))
    if kind is OpenAIResponses:
        return response(item({"type": "message"}, "output_text", words))
    return sse(delta(content=words), delta("stop"), "[DONE]")


# A server's own words for a broken rule, where a client has to recognise them.
WORDING = {
    "prefix": "messages.1.content.0: Invalid `signature` in `thinking` block."
    " The block is bound to a different conversation."
}


def refusal(words, status=400):
    return httpx.Response(status, json={"error": {"message": words}})


class Strict(Mock):
    """A `Mock` of one of `SERVERS`. It answers 400 to a broken rule, and at last just "Hello".

    A response may also be a function of the request's body. `broken` lists the broken rules.
    """

    def __init__(self, server, *responses, **options):
        kind, base_url, model = SERVERS[server]
        super().__init__(*responses, kind=kind, **{"base_url": base_url, "model": model, **options})
        self.server, self.broken = server, []

    def handle(self, request):
        if found := sorted(faults(self.server, request.content)):
            self.requests.append(request)
            self.broken += found
            # The model reads an error's words, so the body must not be among them.
            print(request.content)
            return refusal(f"{self.server}: {[WORDING.get(rule, rule) for rule in found]}")
        self.responses = self.responses or [answer(type(self.model))]
        if callable(self.responses[0]):
            self.responses[0] = self.responses[0](json.loads(request.content))
        return super().handle(request)

    @property
    def history(self):
        return self.body.get("messages") or self.body["input"]
