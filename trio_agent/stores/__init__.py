"""Where conversations are kept, so that they survive a crash and can be shared by processes."""

from .._store import Lease, Store
from ._postgres import PostgresStore
from ._sqlite import SQLiteStore

__all__ = ["Lease", "PostgresStore", "SQLiteStore", "Store"]
