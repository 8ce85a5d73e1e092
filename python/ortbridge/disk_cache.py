"""The folder that keeps compiled graphs between processes. It knows nothing of what they hold.

An entry is code, so it is read only from a folder and a file that no other user can write. Nothing
that goes wrong here is an error: it costs a compilation, and one warning in a process.
"""

import contextlib
import hashlib
import logging
import os
import re
import secrets
import stat
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

ENVIRONMENT_VARIABLE = "ORTBRIDGE_CACHE_DIR"
LIMIT_BYTES = 1 << 30

# The folder may hold other files, which are never touched.
_OURS = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.(frame|graph|backward|partial)")
_ABANDONED_AFTER_SECONDS = 3600
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger("ortbridge.cache")
_has_warned = False


def folder() -> Path | None:
    """None if the cache is turned off."""
    chosen = os.environ.get(ENVIRONMENT_VARIABLE)
    if chosen is not None:
        is_off = chosen.strip().lower() in ("off", "0", "")
        return None if is_off else Path(os.path.abspath(os.path.expanduser(chosen)))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "ortbridge")
    return None  # The user has no home.


def digest(*parts: object) -> str:
    """Half of an entry's name, which is `KEY-VARIANT.KIND`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def variants(key: str) -> list[str]:
    """The names of the entries with this key, the most recently used first."""
    try:
        with _opened() as place:
            found = _files(place, key)
    except OSError as error:
        _cannot("read", error)
        return []
    return sorted(found, key=lambda name: -found[name].st_mtime_ns)


def read(name: str) -> bytes | None:
    try:
        with _opened() as place:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(name, flags, dir_fd=place), "rb") as file:
                _require_private(os.fstat(file.fileno()), name)
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(name, content):
                return content
            _log.info("The entry %s is damaged, and will be compiled again.", name)
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=place)
    except OSError as error:
        _cannot("read", error)
    return None


def mark_used(name: str) -> None:
    with contextlib.suppress(OSError), _opened() as place:
        os.utime(name, dir_fd=place, follow_symlinks=False)


def write(name: str, content: bytes) -> None:
    """A reader finds the whole entry or none. The checksum tells of one that a crash cut short."""
    partial = f"{name[:32]}-{secrets.token_hex(16)}.partial"
    try:
        with _opened(create=True) as place:
            try:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(partial, flags, 0o600, dir_fd=place), "wb") as file:
                    file.write(_checksum(name, content) + content)
                os.replace(partial, name, src_dir_fd=place, dst_dir_fd=place)
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(partial, dir_fd=place)
            _trim(place)
    except OSError as error:
        _cannot("written", error, even_if_missing=True)


def sizes() -> list[int]:
    """The bytes of each entry. Raises `OSError` if the folder cannot be used."""
    with contextlib.suppress(FileNotFoundError), _opened() as place:
        return [status.st_size for status in _files(place).values()]
    return []


def clear() -> int:
    """Removes all entries, even from a folder that is not private, and says how many there were."""
    with contextlib.suppress(FileNotFoundError), _opened(private=False) as place:
        names = _files(place)
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=place)
        return len(names)
    return 0


@contextlib.contextmanager
def _opened(*, create: bool = False, private: bool = True) -> Iterator[int]:
    """All goes through one descriptor, so the folder cannot be swapped after it was checked."""
    path = folder()
    if path is None:
        raise FileNotFoundError("the cache is turned off")
    if create:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    place = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if private:
            _require_private(os.fstat(place), "it")
        yield place
    finally:
        os.close(place)


def _require_private(status: os.stat_result, what: str) -> None:
    # Root can write anything anyway, and often builds the image that another user runs.
    if status.st_uid not in (os.geteuid(), 0):
        raise PermissionError(f"{what} belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write {what}")


def _files(place: int, key: str = "") -> dict[str, os.stat_result]:
    found = {}
    for name in os.listdir(place):
        if name.startswith(key) and _OURS.fullmatch(name) and not (key and _is_partial(name)):
            with contextlib.suppress(FileNotFoundError):  # Another process may remove it.
                found[name] = os.stat(name, dir_fd=place, follow_symlinks=False)
    return found


def _is_partial(name: str) -> bool:
    return name.endswith(".partial")


def _trim(place: int) -> None:
    """Keeps the most recently used entries that fit."""
    room = LIMIT_BYTES
    for name, status in sorted(_files(place).items(), key=lambda file: -file[1].st_mtime_ns):
        if _is_partial(name):
            stays = time.time() - status.st_mtime < _ABANDONED_AFTER_SECONDS
        elif stays := status.st_size <= room:
            room -= status.st_size
        if not stays:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=place)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _cannot(done: str, error: OSError, even_if_missing: bool = False) -> None:
    global _has_warned
    if _has_warned or (isinstance(error, FileNotFoundError) and not even_if_missing):
        return
    _has_warned = True
    warnings.warn(
        f"ortbridge: the cache in {folder()} cannot be {done}: {error.strerror or error}. So "
        f"graphs are compiled again in each process. Set {ENVIRONMENT_VARIABLE} to a folder "
        "that only you can write, or to off.",
        stacklevel=1,
    )
