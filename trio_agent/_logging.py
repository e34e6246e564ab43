"""The library's logger."""

import logging

logger = logging.getLogger("trio_agent")
