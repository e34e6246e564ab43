"""Ready tools, and helpers for those who write tools."""
