"""A conversation, and what a reply does to it. No I/O, no trio."""
