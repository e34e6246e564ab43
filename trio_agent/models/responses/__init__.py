"""OpenAI Responses: its requests and its stream. No I/O."""
