"""A conversation and its store. Read `owner` first, then `writer` and `interrupting`."""
