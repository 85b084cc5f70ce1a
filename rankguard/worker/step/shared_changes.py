"""Sees which shared items the script changes outside its update block, and keeps copies from before it does."""

from collections.abc import Container

from rankguard.state.format.tree import Packed
from rankguard.worker.protected.items import Protected


class SharedChanges:
    """Changes count from the last mark, which is set at each commit and at each step's start."""

    def __init__(self, protected: Protected) -> None:
        self._protected = protected
        self._versions: dict[str, object] = {}
        self._copies: dict[str, Packed] = {}

    def mark(self) -> list[str]:
        """Returns the items that have changed since the mark before."""
        versions = self._protected.versions()
        changed = self._differing(versions)
        self._versions = versions
        self._copies = {}
        return changed

    def changed(self) -> list[str]:
        return self._differing(self._protected.versions())

    def copy(self, keys: Container[str]) -> dict[str, Packed]:
        """Call it while the items are as at the mark."""
        protected = self._protected
        for key in protected.committed_keys():
            if key in keys:
                self._copies[key] = protected.items[key].read(protected.objects)
                self._copies[key].detach()
        return self._copies

    def items_at_mark(self) -> dict[str, Packed] | None:
        """Copies, and views of the other items. None if an item has changed of which there is no copy."""
        protected = self._protected
        keys = protected.committed_keys()
        if any(key in keys and key not in self._copies for key in self.changed()):
            return None
        return {key: self._copies.get(key) or protected.items[key].read(protected.objects) for key in keys}

    def _differing(self, versions: dict[str, object]) -> list[str]:
        return [key for key, version in self._versions.items() if versions.get(key, version) != version]
