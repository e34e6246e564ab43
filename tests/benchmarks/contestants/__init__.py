"""One module for each contestant, imported only in the process that measures it. Each has:

LOOP        The module of its event loop.
PACKAGES    The distributions whose versions are printed.
connect     `async with connect(url, work) as new_chat`. The model gets `work` as a tool.

`await new_chat().reply(prompt, on_text)` streams a reply, calls `on_text()` for each delta, and
returns whether it ran to its end. Another task may call the chat's `stop()`.
"""

MODEL = "gpt-4o-2024-08-06"  # autogen wants a name that it knows.
INSTRUCTIONS = "Be brief."
# Room for every open reply. More idle connections would only slow the pool down.
POOL = {"max_connections": 5000, "max_keepalive_connections": 100}
