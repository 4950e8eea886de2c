"""Tell when an error comes from a full temporary folder, whichever library met it."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from workbench.core.errors import Cancelled, WorkbenchError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_LAST_BYTES = 64 * 1024  # a failed write may leave a few blocks free


class CannotWrite(WorkbenchError):
    """A path that the user chose cannot be written."""


class TemporaryFolderFull(WorkbenchError):
    """The temporary folder has no room for a copy of the model, the data or a build."""

    @classmethod
    def here(cls, advice: str = "") -> "TemporaryFolderFull":
        folder = tempfile.gettempdir()
        return cls(f"The temporary folder {folder} is full. Free some space, or set TMPDIR to a larger disk.{advice}")


def _chain(error: BaseException) -> list[BaseException]:
    links = [error]
    while (earlier := links[-1].__cause__ or links[-1].__context__) and earlier not in links:
        links.append(earlier)
    return links


def says_no_room(error: BaseException) -> bool:
    """Compilers and C++ libraries pass on the system's message without its number."""
    return any(os.strerror(number) in str(link) for link in _chain(error) for number in _NO_ROOM)


def temporary_folder_is_full() -> bool:
    with suppress(OSError):
        disk = os.statvfs(tempfile.gettempdir())
        no_blocks = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _LAST_BYTES
        return no_blocks or (disk.f_files > 0 and disk.f_favail == 0)
    return False


def blames_temporary_folder(error: BaseException) -> bool:
    """Some libraries do not say why a write failed, so the disk is looked at too."""
    links = _chain(error)
    if any(isinstance(link, TemporaryFolderFull) for link in links):
        return True
    if any(isinstance(link, CannotWrite) for link in links):
        return False
    return says_no_room(error) or temporary_folder_is_full()


@contextmanager
def naming_a_full_folder(advice: str = "") -> Iterator[None]:
    """Turn a failure that comes from a full temporary folder into an error that says so."""
    try:
        yield
    except (Cancelled, TemporaryFolderFull):
        raise
    except Exception as error:
        if blames_temporary_folder(error):
            raise TemporaryFolderFull.here(advice) from None
        raise
