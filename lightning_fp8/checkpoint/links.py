"""Keeps links such as last.ckpt on a whole checkpoint while their new targets are being written."""

import os
from pathlib import Path

from lightning_fp8.checkpoint.files import Location, replace_link


class LinkKeeper:
    """Only the trainer's own thread touches a link, so it cannot race with whoever made it."""

    def __init__(self) -> None:
        self._whole: dict[str, str] = {}  # each link's last target that existed
        self._wanted: dict[str, str] = {}
        self._removals: list[Location] = []

    @property
    def is_behind(self) -> bool:
        return bool(self._wanted or self._removals)

    def watch(self, link: str) -> bool:
        """False if `link` is not a link to a file, so that there is nothing to fall back on."""
        self._whole = {
            known: whole for known, whole in self._whole.items() if os.path.islink(known)
        }
        if os.path.islink(link) and os.path.exists(link):
            self._whole.setdefault(link, os.readlink(link))
            return True
        self._whole.pop(link, None)
        return False

    def has_other_link(self, file: Location, folder: str) -> bool:
        """Whether a link that is not watched, such as an earlier run's, leads to `file`."""
        links = (
            os.path.join(folder, path.name) for path in Path(folder).glob("*") if path.is_symlink()
        )
        return any(link not in self._whole and _same(link, file.path) for link in links)

    def postpones(self, removal: Location) -> bool:
        """Keeps the removal for `catch_up`, if a link falls back on that file."""
        if needed := self._needs(removal):
            self._removals.append(removal)
        return needed

    def _needs(self, file: Location) -> bool:
        if os.path.islink(file.path):
            return False
        return any(_same(_resolve(*pair), file.path) for pair in self._whole.items())

    def fall_back(self) -> None:
        """Points each link that has been left dangling at its earlier target."""
        for link, whole in self._whole.items():
            if os.path.islink(link) and (target := os.readlink(link)) != whole:
                if os.path.exists(link):
                    self._whole[link] = target
                    self._wanted.pop(link, None)
                else:
                    self._wanted[link] = target
                    replace_link(link, whole)

    def catch_up(self) -> list[Location]:
        """Call this when no write is pending. Returns the removals that are now safe."""
        self.fall_back()
        wanted, removals, self._wanted, self._removals = self._wanted, self._removals, {}, []
        for link, target in wanted.items():
            if os.path.exists(_resolve(link, target)):
                replace_link(link, target)
                self._whole[link] = target
        return [removal for removal in removals if not self._needs(removal)]


def _resolve(link: str, target: str) -> str:
    return os.path.join(os.path.dirname(link), target)


def _same(a: str, b: str) -> bool:
    return os.path.realpath(a) == os.path.realpath(b)
