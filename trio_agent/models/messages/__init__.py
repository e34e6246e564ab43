"""Anthropic Messages: its requests and its stream. No I/O."""
