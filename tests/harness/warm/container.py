"""Makes a command's process unlike the tests' own, as these variables ask:

PINFOLD_TESTS_HEARTBEAT  seconds of silence after which a process counts as dead
PINFOLD_TESTS_CLOCK      a file that holds how many seconds its clock is ahead, from now on
PINFOLD_TESTS_CONTAINER  it is process 1 of a PID namespace of its own, under the same hostname
"""

import ctypes
import datetime
import os
import time

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWPID = 0x20000, 0x10000000, 0x20000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000


def enter():
    if os.environ.pop("PINFOLD_TESTS_CONTAINER", None):
        _unshare()
    if seconds := os.environ.get("PINFOLD_TESTS_HEARTBEAT"):
        from pinfold.store import liveness

        liveness.HEARTBEAT_TIMEOUT = datetime.timedelta(seconds=float(seconds))
    if path := os.environ.get("PINFOLD_TESTS_CLOCK"):
        _skew_clock(os.open(path, os.O_RDONLY))


def _unshare():
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()

    def check(status):
        if status:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    check(libc.unshare(_CLONE_NEWPID | _CLONE_NEWNS | (_CLONE_NEWUSER if user else 0)))
    maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
    for name, text in maps.items() if user else ():
        with open(f"/proc/self/{name}", "w") as file:  # noqa: PTH123
            file.write(text)
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    check(libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None))
    check(libc.mount(b"proc", b"/proc", b"proc", 0, None))


def _skew_clock(descriptor):
    """For all that Pinfold reads the time of day from. Request signatures keep the true one."""
    import psutil

    from pinfold.records import encoding

    true_time, true_boot = time.time, psutil._psplatform.boot_time

    def ahead():
        return float(os.pread(descriptor, 12, 0))

    class Skewed(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.datetime.fromtimestamp(time.time(), tz)

    time.time = lambda: true_time() + ahead()
    psutil._psplatform.boot_time = lambda: true_boot() + ahead()
    encoding.datetime = Skewed
