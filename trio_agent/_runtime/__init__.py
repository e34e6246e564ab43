"""The trio part. Read `loop` first, then `scheduler`."""
