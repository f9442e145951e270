"""Runs in a child process, on whichever `memcache_hybrid` that finds."""

import sys


class Package:
    def __init__(self, first_path):
        sys.path[:0] = first_path
        import memcache_hybrid

        self._package = memcache_hybrid

    def signature(self, kind, method):
        return getattr(getattr(self._package, kind), method).__doc__.splitlines()[0]

    def answers_without_memory(self):
        """All that a client does without a device: ask the meta service."""
        store, keys = self._package.DistributedObjectStore(), ["absent"]
        return {
            "directions": [int(self._package.H2G), int(self._package.G2H)],
            "init": store.init(0, False),
            "exists": store.batch_is_exist(keys),
            "lease": store.batch_add_lease(keys, 1000),
            "info": [
                [i.size(), i.gva_list(), i.type_list()] for i in store.batch_get_key_info(keys)
            ],
            "release": store.batch_remove_lease(keys),
            "remove": store.remove_batch(keys),
        }
