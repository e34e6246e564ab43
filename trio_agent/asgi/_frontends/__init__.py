"""Speaking to stock front ends: AG-UI, and the AI SDK's UI message stream.

Such a client keeps its own list of messages, and sends all of it with each request. We trust only
the stored conversation, so a request goes through four steps, of which only the first and the last
do I/O (`responses`):

1. Follow the conversation up to the present, and fold its events into a `Transcript`.
2. Read the request into a `Wish`: the user's last message, and any answers.
3. Hold the wish against the transcript (`planning`). It may be a new prompt, an edit, or answers.
   It may also be nothing new, as when a request is sent twice or a page is reloaded.
4. Bring the client up to date from the transcript, and then translate live events. Those are a new
   reply's own, or if there is nothing new, the follower's.
"""
