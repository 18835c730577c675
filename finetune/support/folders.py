"""The one way to write a folder: the new content is whole on the disk before any of the old content goes.

A writer fills a hidden work folder, and then commits it in one of three ways.

- If the target does not exist, the new folder is renamed to it.
- If all of the target is replaced, the two folders exchange their names in one system call.
- Otherwise the files move in one by one, under a journal. That serves a folder which also holds other files, a mount
  point, and a file system such as NFS that cannot exchange names. The files that mark the folder as whole go first and
  come last, so nobody can load a mixture. After a kill, `settle` completes the moves.
"""

import contextlib
import ctypes
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from finetune.support.console import log
from finetune.support.errors import UserError
from finetune.support.files import leftovers, read_json, set_aside, sync_folder, write_json, writing

_JOURNAL = ".replacing"  # The name of a work folder whose files are moving in.
_MOVES = "moves.json"
_NEW = "new"
_CURRENT_FOLDER = -100  # Linux's AT_FDCWD
_EXCHANGE = 2  # Linux's RENAME_EXCHANGE

Replaceable = Callable[[], set[Path]]  # It returns the paths that may be deleted, or refuses with a UserError.


def contents(folder: Path) -> set[Path]:
    """Return all that lies in a folder, apart from our own work in progress and a mount point's `lost+found`."""
    if not folder.is_dir():
        return {folder} if folder.exists() else set()
    settle(folder)
    with writing(folder):
        entries = set(folder.iterdir()) - {*leftovers(folder), folder / "lost+found"}
    return entries | {path for entry in entries if not entry.is_symlink() for path in entry.rglob("*")}


def refuse_contents(folder: Path) -> set[Path]:
    """A `Replaceable` for a folder in which nothing may be replaced."""
    if contents(folder):
        raise UserError(f"{folder} is not an empty folder. Choose a new one, so that nothing is overwritten.")
    return set()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _work_lock(work: Path, seconds: float) -> FileLock:
    """A writer holds this lock while it lives. The kernel frees the lock of a process that dies."""
    return FileLock(work / ".lock", timeout=seconds)


@contextlib.contextmanager
def _one_at_a_time(parent: Path) -> Iterator[None]:
    """Wait for other writers in this folder. Where a folder cannot be locked, the journal's name keeps them apart."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            descriptor = os.open(parent, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _exchange(first: Path, second: Path) -> bool:
    """Swap the names of two folders at once. Returns False where the system cannot do that."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_CURRENT_FOLDER, bytes(first), _CURRENT_FOLDER, bytes(second), _EXCHANGE) == 0)


def _follow_journal(folder: Path) -> None:
    """Make the moves that the folder's journal lists. This may be cut short and repeated any number of times."""
    journal = folder / _JOURNAL
    new = journal / _NEW
    if (journal / _MOVES).exists():
        moves = read_json(journal / _MOVES)
        waiting = [name for name in moves["add"] if os.path.lexists(new / name)]
        if waiting == moves["add"]:  # Nothing has moved in yet, so whatever has these names is old.
            for name in moves["delete"]:
                (folder / name).unlink(missing_ok=True)
            for name in moves["keep"]:
                if os.path.lexists(folder / name):
                    kept = set_aside(folder / name, "kept")
                    log.warning(f"The name {folder / name} is needed. The file that was there is now {kept.name}.")
        for name in waiting:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).rename(folder / name)
        emptied = {parent for name in moves["delete"] for parent in Path(name).parents[:-1]}
        for subfolder in sorted(emptied, reverse=True):
            with contextlib.suppress(OSError):  # The folder is still in use.
                (folder / subfolder).rmdir()
        sync_folder(folder)
        (journal / _MOVES).unlink()
    shutil.rmtree(journal, ignore_errors=True)


def settle(folder: Path) -> None:
    """Complete a commit that a kill has cut short, if there is one. Readers of our folders call this first."""
    if not os.path.isdir(folder / _JOURNAL):
        return
    with writing(folder), contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # Some file systems have no locks.
            held.enter_context(_work_lock(folder / _JOURNAL, seconds=-1))
        _follow_journal(folder)


class StagedFolder:
    """New content for the folder `target`. Write it under `path`, and then call `commit` or `discard`.

    In a `with` statement, it gives `path`, and commits if the block ends without an error.

    Args:
        target: The folder to write. One that exists stays the same folder, since it may be private or a mount point.
        replaceable: Asked at the moment of the commit. Any other file that has a needed name becomes `kept-NAME`.
        marks: The names of the files whose presence says that such a folder is whole.
        reserved: Further names that other files must not keep, because a reader would prefer those files to ours.
    """

    def __init__(
        self, target: Path, replaceable: Replaceable, marks: Collection[str], reserved: Collection[str] = ()
    ) -> None:
        self.target = target.expanduser().absolute()
        self._real = self.target.resolve()
        self._replaceable = replaceable
        self._marks = marks
        self._reserved = reserved
        self._work = self._hidden_name(self._real if self._real.is_dir() else self._real.parent)
        self._lock = _work_lock(self._work, seconds=0)
        self.path = self._work / _NEW
        with writing(self.target):
            self._real.parent.mkdir(parents=True, exist_ok=True)
            with _one_at_a_time(self._real.parent):
                settle(self._real)
                self._remove_abandoned_work()
                self.path.mkdir(parents=True)
                with contextlib.suppress(OSError, NotImplementedError):  # Some file systems have no locks.
                    self._lock.acquire()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not error:
            self.commit()
            return
        self.discard()
        if isinstance(error, OSError):
            with writing(self.target):
                raise error

    def commit(self) -> None:
        try:
            with writing(self.target), _one_at_a_time(self._real.parent):
                for folder, _, _ in os.walk(self.path):
                    sync_folder(Path(folder))
                settle(self._real)
                old = {self._real / path.absolute().relative_to(self.target) for path in self._replaceable()}
                if not self._real.exists():
                    self.path.rename(self._real)
                elif not (self._holds_only(old) and self._swap()):
                    self._move_in(old)
                sync_folder(self._real)
                with contextlib.suppress(PermissionError):
                    sync_folder(self._real.parent)
        finally:
            self.discard()

    def discard(self) -> None:
        self._lock.release()
        shutil.rmtree(self._work, ignore_errors=True)

    def _hidden_name(self, parent: Path) -> Path:
        return parent / f".{self._real.name}.{uuid.uuid4().hex[:8]}.partial"

    def _remove_abandoned_work(self) -> None:
        for place in (self._real, self._real.parent):
            for work in leftovers(place, glob.escape(self._real.name)):
                with contextlib.suppress(OSError, NotImplementedError), _work_lock(work, seconds=0):
                    shutil.rmtree(work)
                    log.warning(f"Removed {work}, which an earlier attempt left when it was killed.")

    def _holds_only(self, old: set[Path]) -> bool:
        ours = old | {parent for path in old for parent in path.parents}
        entries = set(self._real.iterdir()) - {self._work}
        return entries <= ours and contents(self._real) <= ours

    def _swap(self) -> bool:
        """Replace the whole folder at once. Returns False, with nothing changed, where the system cannot."""
        beside = self._hidden_name(self._real.parent)
        try:
            shutil.copymode(self._real, self.path)
            self.path.rename(beside)
        except OSError:  # The target is a mount point, or its parent is not ours to write.
            return False
        if not _exchange(beside, self._real):
            beside.rename(self.path)
            return False
        # The user's own folder is now `beside`. It gets the new files too, and then takes its name back, so that it
        # keeps its owner and its access rights, and stays the working folder of any shell that is in it.
        with contextlib.suppress(OSError):
            for entry in list(beside.iterdir()):
                shutil.rmtree(entry) if _is_folder(entry) else entry.unlink()
            shutil.copytree(self._real, beside, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
            for folder, _, _ in os.walk(beside):
                sync_folder(Path(folder))
            _exchange(beside, self._real)
        shutil.rmtree(beside, ignore_errors=True)
        return True

    def _move_in(self, old: set[Path]) -> None:
        new = [path.relative_to(self.path) for path in self.path.rglob("*") if not _is_folder(path)]
        deleted = [path.relative_to(self._real) for path in old if not _is_folder(path)]
        needed = {*new, *map(Path, self._reserved)} - set(deleted)

        def marks_last(names: Iterable[Path]) -> list[str]:
            ordered = sorted(names, key=lambda name: (name.name in self._marks, -len(name.parts), name))
            return list(map(str, ordered))

        moves = {"delete": marks_last(deleted)[::-1], "keep": marks_last(needed)[::-1], "add": marks_last(new)}
        write_json(self._work / _MOVES, moves)
        self._work.rename(self._real / _JOURNAL)  # From here on, the folder will get the new content.
        sync_folder(self._real)
        _follow_journal(self._real)
