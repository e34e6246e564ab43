"""The trio part. Read `loop` first, then `scheduler` and `tool_call`."""
