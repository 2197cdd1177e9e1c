"""What building and loading share: the store, its formats and its errors.

`ShardyardError` is the only public name. The modules beside it serve the other Shardyard packages.
"""

from shardyard_store.errors import ShardyardError

__all__ = ["ShardyardError"]
