"""A Slurm cluster of the tests' own, in one folder. Each node has its own network, name and processes."""

import os
import re
import subprocess

from cluster import Namespaces
from launching import environment_for, wait_for

NODES = ("node08", "node09", "node10")
_HEAD = "head"
_CONFIG = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n.spool
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
KillWait=120
ReturnToService=2
# As on a strict site: the batch script must undo both.
KillOnBadExit=1
WaitTime=1
GresTypes=gpu
NodeName=node[08-10] CPUs=4 RealMemory=2000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
_GPUS = "Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n"  # Slurm only needs a device file for each


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self._network = Namespaces(folder)
        self._daemons = {}
        self._addresses = {name: f"10.77.0.{number}" for number, name in enumerate((_HEAD, *NODES), 2)}
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in self._addresses.items()))
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        (folder / "gres.conf").write_text(_GPUS)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def boot(self):
        files = (f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        # --force, since pytest's folder is closed to other users.
        self._start(
            "munged", _HEAD, "munged", "--foreground", "--force", f"--socket={self.folder}/munge.socket", *files
        )
        wait_for((self.folder / "munge.socket").exists)
        self._start("slurmctld", _HEAD, "slurmctld", "-D")
        self.start_nodes()

    def start_nodes(self, idle=True):
        """Starts the nodes that are off."""
        for node in NODES:
            if node not in self._daemons:
                self._start(node, node, "slurmd", "-D", "-c")
        if idle:
            wait_for(lambda: self.ask("sinfo", "--noheader", "--format=%t %D").split() == ["idle", str(len(NODES))])

    def crash(self, node):
        """All its processes die at once."""
        self._daemons.pop(node).communicate()

    def start(self, *command, cwd=None, popen=None, **variables):
        """A user's command on the head node."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | (popen or {})
        return subprocess.Popen(
            self._on(_HEAD, *command), cwd=cwd, env=self._environment(**variables), text=True, **streams
        )

    def ask(self, *command, **settings):
        return self.start(*command, **settings).communicate()[0]

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.ask("scontrol", "show", "job", number)))

    def close(self):
        for name in list(self._daemons):
            self.crash(name)
        self._network.close()

    def _start(self, name, host, *command):
        """Below a first process that lasts until its input closes, and takes all others with it."""
        init = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", '"$@" & read _', "sh"]
        with (self.folder / f"{name}.log").open("ab") as log:
            self._daemons[name] = subprocess.Popen(
                self._on(host, *init, *command), env=self._environment(), stdin=subprocess.PIPE, stdout=log, stderr=log
            )

    def _on(self, host, *command):
        names = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', self.folder / "hosts"]
        return [*self._network.command_prefix(host), *map(str, (*names, *command))]

    def _environment(self, **variables):
        """With none of a real cluster's variables, and with a home of its own for the token."""
        inherited = environment_for(self.folder)
        ours = {name: value for name, value in inherited.items() if not re.match("SLURM|SBATCH|SRUN|RANKGUARD", name)}
        return ours | {"SLURM_CONF": str(self.folder / "slurm.conf"), "HOME": str(self.folder)} | variables
