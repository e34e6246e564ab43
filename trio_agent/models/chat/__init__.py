"""OpenAI Chat Completions: its requests and its stream. No I/O."""
