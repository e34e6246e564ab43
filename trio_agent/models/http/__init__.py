"""The trio side that the three protocols share: one streamed POST, and its settings."""
