"""The example's two tools, which only pretend, and a stand-in for a model."""

import json

import trio

from trio_agent import ToolContext, ToolResult, tool
from trio_agent.models import Call, Emit, Finish, Request, Text

# How the note begins that the model is given after a response that was cut.
NOTE = "[Your previous answer was interrupted"


@tool(timeout=60, repeatable=True)
async def build(context: ToolContext[None], target: str) -> str:
    """Build a target. It takes a few seconds."""
    for step in ("Fetching", "Compiling", "Linking", "Testing"):
        await context.progress(f"{step}...\n")
        await trio.sleep(1)
    return f"Built {target}"


@tool(permission="ask")
async def deploy(target: str) -> str:
    """Deploy a target that has been built."""
    await trio.sleep(1)
    return f"Deployed {target}"


class Script:
    """Builds whatever it is sent, deploys it, and sums up.

    It keeps no state, but reads its place from the history. `ScriptedModel` plays one list of turns
    once, which suits a test and not a server.
    """

    async def stream(self, request: Request, emit: Emit) -> None:
        # Leave out each response that was cut, and the note after it, so that we begin it anew.
        messages = [m for m in request.messages if not (m.incomplete or m.text.startswith(NOTE))]
        prompt = next((m.text for m in reversed(messages) if m.role == "user"), "")
        last = messages[-1].parts[-1] if messages else None
        name = None  # Of the tool to call.
        if not isinstance(last, ToolResult):
            text, name = "I follow a script. First I build what you sent. Try Stop.", "build"
        elif last.status != "ok":
            text = f"That call ended as {last.status}, so I will leave it there."
        elif last.output.startswith("Built"):
            text, name = "The build passed. Deploying needs your approval.", "deploy"
        else:
            text = f"All done: {prompt} is live."
        for word in text.split(" "):
            await trio.sleep(0.08)
            await emit(Text(word + " "))
        if name:
            arguments = json.dumps({"target": prompt}, ensure_ascii=False)
            await emit(Call(index=0, name=name, arguments=arguments))
        await emit(Finish("tool_calls" if name else "stop"))
