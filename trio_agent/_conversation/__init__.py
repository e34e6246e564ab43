"""A conversation and its store. Read `owner` first."""
