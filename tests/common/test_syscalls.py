"""The system calls that rankguard makes by itself."""

import os
import signal

import pytest

from rankguard.common import syscalls


def test_a_program_gets_its_environment_and_descriptors():
    output = syscalls.memfd_create("test")
    pid = syscalls.spawn(["/bin/sh", "-c", "echo $WORD >&7"], {"WORD": "a=é"}, {7: output})
    assert os.waitpid(pid, 0) == (pid, 0)
    assert os.pread(output, 100, 0).decode() == "a=é\n"
    assert not os.get_inheritable(output)
    os.close(output)


def test_a_program_leads_a_session_and_is_killed_through_its_pidfd():
    pid = syscalls.spawn(["/bin/sleep", "60"], {}, {})
    session = os.getsid(pid)
    pidfd = syscalls.pidfd_open(pid)
    syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
    assert (session, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) == (pid, -signal.SIGKILL)
    with pytest.raises(ProcessLookupError):
        syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
    os.close(pidfd)


def test_a_missing_program_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        syscalls.spawn([str(tmp_path / "absent")], {}, {})
