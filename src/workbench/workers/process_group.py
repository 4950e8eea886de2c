"""End a process together with all that it has started: a session on Linux and macOS, and a job object on Windows."""

import contextlib
import os
import signal
import sys

if sys.platform == "win32":
    import ctypes
    import struct
    from ctypes.wintypes import HANDLE

    _KERNEL = ctypes.WinDLL("kernel32")
    _KERNEL.CreateJobObjectW.restype = _KERNEL.OpenProcess.restype = HANDLE
    _SET_QUOTA_AND_TERMINATE = 0x0101
    _KILL_ON_CLOSE, _NO_CRASH_DIALOG = 0x2000, 0x0400
    _EXTENDED_LIMITS = 9  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION has 144 bytes, with its flags at byte 16

    def lead_new_group() -> None:
        """On Windows, it is the parent that puts a process in a group."""

    class _JobObject:
        """Windows also ends the group when the process that holds this object dies."""

        def __init__(self, leader: int) -> None:
            self._job = HANDLE(_KERNEL.CreateJobObjectW(None, None))
            self._leader = HANDLE(_KERNEL.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, leader))
            limits = struct.pack("16xI124x", _KILL_ON_CLOSE | _NO_CRASH_DIALOG)
            _KERNEL.SetInformationJobObject(self._job, _EXTENDED_LIMITS, limits, len(limits))
            _KERNEL.AssignProcessToJobObject(self._job, self._leader)

        def kill(self, leader_too: bool) -> None:
            if leader_too:
                _KERNEL.TerminateProcess(self._leader, 1)
            for handle in (self._job, self._leader):
                _KERNEL.CloseHandle(handle)
                handle.value = None

    ProcessGroup = _JobObject

else:

    def lead_new_group() -> None:
        os.setsid()

    class ProcessGroup:
        def __init__(self, leader: int) -> None:
            self._leader = leader

        def kill(self, leader_too: bool) -> None:
            """A leader that has only just started is not in its group yet."""
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._leader, signal.SIGKILL)
            if leader_too:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._leader, signal.SIGKILL)
