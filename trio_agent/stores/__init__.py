"""Where conversations are kept, so that they survive a crash and can be shared by processes."""

from .._conversation.browsing import ConversationInfo
from .._conversation.storage import Lease
from .._conversation.store import Store
from .._names import publish as _publish
from ._postgres import PostgresStore
from ._sqlite import SQLiteStore

__all__ = ["ConversationInfo", "Lease", "PostgresStore", "SQLiteStore", "Store"]

_publish(globals())
