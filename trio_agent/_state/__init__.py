"""A conversation, and what a reply does to it. Nothing here waits, does I/O or imports trio.

How it works
------------

A conversation is a list of *records*: small facts, such as "the user said this" or "that call has
this result" (`records`). The list only grows, and it is all that is ever stored (`codec`).

A `Log` holds the list, and keeps up to date whatever follows from it: the messages (`history`), how
far each tool call has come (`call_states`), and whether the latest reply is open, parked or over.
Each change to these is a record, with one exception: that a call has started. Loading a
conversation appends its stored records to an empty log, which so comes to the same state.

A running reply writes through a `Recorder`. Its methods append records, and then publish any events
that tell of them. They are plain functions, with no checkpoint at which a cancellation could
strike. So each change happens whole or not at all, and a cancelled reply can still be closed.

A model's response collects in a `Draft`, one for each attempt, and reaches the log when its stream
has ended (`response`). A sub-agent has a log of its own inside its parent's (`subagents`).

Followers are told the `Story` of the records. What has streamed and is not in a record yet, they
get from the notes in `live`. `telling` puts the two in one order.

Three verbs are used for three different ends. A call *finishes* when it gets its result. A reply's
block *closes* when it appends its last record, and *ends* when that is written or the write has
failed (`reply_states`). The reply is then *over*, unless it closed as parked.
"""
