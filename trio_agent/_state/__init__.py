"""A conversation, and what a reply does to it. Nothing here waits, does I/O or imports trio.

How it works
------------

A conversation is a list of *records*: small facts, such as "the user said this" or "that call has
this result" (`records`). The list only grows, and it is all that is ever stored (`codec`).

A `Log` holds the list, and keeps up to date whatever follows from it: the messages (`history`), how
far each tool call has come (`call_states`), and whether the latest reply is open, parked or over.
Appending a record is the only way to change any of that. Loading a conversation appends its stored
records to an empty log, so a loaded conversation is in the same state as the one that was stored.

A running reply writes through a `Recorder`. Each of its methods appends records, and then publishes
the events that tell of them. They are plain functions, with no checkpoint at which a cancellation
could strike. So each change happens whole or not at all, and a cancelled reply can still be closed.

A model's response collects in a `Draft`, one for each attempt, and reaches the log when its stream
has ended (`response`). A sub-agent has a log of its own inside its parent's (`subagents`).

Three verbs are used for three different ends. A call *finishes* when it gets its result. A reply
*closes* when its last record is appended. It *ends* when that record is stored (`reply_states`).
"""
