"""Tell when an error comes from a full temporary folder, whichever library met it."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from workbench.core.codes import Code
from workbench.core.errors import Cancelled, WorkbenchError

_NO_ROOM = [os.strerror(errno.ENOSPC)]
_NO_ROOM.append("not enough space on the disk" if sys.platform == "win32" else os.strerror(errno.EDQUOT))
_LAST_BYTES = 64 * 1024  # a failed write may leave a few blocks free


def full_folder_error() -> WorkbenchError:
    """Return the error for a temporary folder that has no room for a copy of the model, the data or a build."""
    message = f"The temporary folder {tempfile.gettempdir()} is full. Free some space, or set TMPDIR to a larger disk."
    return WorkbenchError(message, code=Code.TEMPORARY_FOLDER_FULL)


def _chain(error: BaseException) -> list[BaseException]:
    links = [error]
    while (earlier := links[-1].__cause__ or links[-1].__context__) and earlier not in links:
        links.append(earlier)
    return links


def says_no_room(error: BaseException) -> bool:
    """Say whether an error reports a full disk. Compilers and C++ libraries give the message without its number."""
    return any(words in str(link) for link in _chain(error) for words in _NO_ROOM)


def temporary_folder_is_full() -> bool:
    with suppress(OSError):
        if sys.platform == "win32":
            return shutil.disk_usage(tempfile.gettempdir()).free < _LAST_BYTES
        disk = os.statvfs(tempfile.gettempdir())
        no_blocks = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < _LAST_BYTES
        return no_blocks or (disk.f_files > 0 and disk.f_favail == 0)
    return False


def blames_temporary_folder(error: BaseException) -> bool:
    """Some libraries do not say why a write failed, so the disk is looked at too."""
    codes = [link.code for link in _chain(error) if isinstance(link, WorkbenchError)]
    if Code.TEMPORARY_FOLDER_FULL in codes:
        return True
    if Code.CANNOT_WRITE in codes:
        return False
    return says_no_room(error) or temporary_folder_is_full()


@contextmanager
def naming_a_full_folder() -> Iterator[None]:
    """Turn a failure that comes from a full temporary folder into an error that says so."""
    try:
        yield
    except Cancelled:
        raise
    except Exception as error:
        if blames_temporary_folder(error):
            raise full_folder_error() from None
        raise
