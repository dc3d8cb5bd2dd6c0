"""Running part of a test in another process, where it may crash or must start clean."""

import faulthandler
import os
import resource
import shutil
import signal
import subprocess
import sys
import traceback

import pytest

WITH_QEMU = pytest.mark.skipif(
    not (os.environ.get("CI") or all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-gcc")))),
    reason="needs qemu-user and a cross compiler",
)


def in_fork(function):
    """The exit code of a forked child that calls `function`: 0, 1 if it raises, or minus a signal."""
    child = os.fork()
    if child == 0:
        status = 1
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.alarm(120)
            function()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_new_python(code, *arguments, **options):
    """What `code` prints in a new interpreter."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
