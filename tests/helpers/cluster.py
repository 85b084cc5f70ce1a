"""Jobs on several hosts, for the tests: agents on loopback, or each in a network namespace of its own."""

import contextlib
import random
import signal
import subprocess

import launching
import psutil
from launching import RANKGUARD, Run, environment_for, json_lines, results_in, wait_for

PORT = 8118


class Cluster:
    """Each host has a folder of its own. Results and records of faults go to the one that they share."""

    def __init__(self, folder):
        self.folder = folder
        octets = random.SystemRandom().choices(range(1, 255), k=3)
        self.address = "127.{}.{}.{}".format(*octets)  # of this test alone
        self.task = []
        self.flags = []
        self.faults = []
        self.variables = {}
        self._runs = []

    def plan(self, *task, flags=(), faults=(), **variables):
        """What all hosts' commands have in common."""
        self.task = list(task)
        self.flags = list(flags)
        self.faults = list(faults)
        self.variables = variables

    def start(self, name, *flags, size=2, total=4, **variables):
        """With msrun's flags, unless `total` is None."""
        counts = (
            [f"--worker_num={total}", f"--local_worker_num={size}", f"--master_addr={self.address}"] if total else []
        )
        variables = {"TEST_OUT": str(self.folder), **self.variables, **variables}
        arguments = [*counts, *self.flags, *flags, *self.task]
        launcher = [*self.command_prefix(name), *RANKGUARD]
        self._runs.append(
            launching.start(self.folder / name, *arguments, faults=self.faults, launcher=launcher, **variables)
        )
        return self._runs[-1]

    def start_in_order(self, *names):
        return [self.start(name, f"--node_rank={node}") for node, name in enumerate(names)]

    def start_controller(self, name, *flags):
        (folder := self.folder / name).mkdir()
        with (folder / "console.txt").open("wb") as console:
            command = [*self.command_prefix(name), *RANKGUARD, "controller", *flags]
            process = subprocess.Popen(command, env=environment_for(folder, **self.variables), stderr=console)
        self._runs.append(Run(folder, process, []))
        return self._runs[-1]

    def command_prefix(self, name):
        return []

    def kill(self, run):
        """All its processes at once, so that none can report its end."""
        processes = freeze(run)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        run.process.wait()
        wait_for(lambda: not launching.alive(processes))

    def wait_for_fault(self, index=0):
        wait_for((self.folder / f"injected_{index}").exists)

    def release(self):
        """Ends a fault of the kind `hold`."""
        (self.folder / "go").touch()

    def steps_done(self):
        return max(
            (entry["step"] + 1 for entry in json_lines(self.folder / "trace.jsonl") if "step" in entry), default=0
        )

    def results(self, *runs, name=None):
        for run in runs:
            assert run.wait().code == 0, run.console[-6000:]
        assert all((self.folder / f"injected_{index}").exists() for index in range(len(self.faults)))
        return results_in(self.folder, name or self.task[-1])

    def close(self):
        for run in self._runs:
            if run.process.poll() is None:
                self.kill(run)
            print(f"---- {run.folder.name}\n{run.console[-5000:]}")  # shown if the test fails


def freeze(run):
    frozen = []
    leader = psutil.Process(run.process.pid)
    while new := [process for process in (leader, *leader.children(recursive=True)) if process not in frozen]:
        for process in new:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGSTOP)
        frozen += new
    return frozen


def controller_of(run):
    def find():
        with contextlib.suppress(psutil.Error):
            return next((p for p in launching.alive(run.descendants()) if "rankguard.supervisor" in p.cmdline()), None)
        return None

    return wait_for(find)


class Namespaces(Cluster):
    """Hosts on one bridge, which has a namespace too: nothing changes in the machine's own network.

    Each host has a name that resolves nowhere. Any that is named `first...`, has the controller's address.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self.address = "10.77.0.1"
        self._holders = {}
        self._hold("switch")
        self._run("switch", "ip link add name bridge0 type bridge", "ip link set bridge0 up")

    def command_prefix(self, name):
        if name not in self._holders:
            number = 1 if name.startswith("first") else len(self._holders) + 1
            pid = self._hold(name)
            port = f"port{len(self._holders)}"
            self._run(
                "switch",
                f"ip link add {port} type veth peer name eth0 address 02:77:00:00:00:{number:02x} netns {pid}",
                f"ip link set {port} master bridge0 up",
            )
            address = f"ip address add 10.77.0.{number}/24 dev eth0"
            self._run(name, f"hostname {name}", address, "ip link set eth0 up", "ip link set lo up")
        return ["nsenter", f"--target={self._holders[name].pid}", "--net", "--uts"]

    def cut(self, run):
        """Packets vanish, both ways, with no error for the sender."""
        self._run(run.folder.name, "nft add table inet cut")
        for hook, side in (("input", "iifname"), ("output", "oifname")):
            self._run(
                run.folder.name,
                f"nft add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; }}",
                f"nft add rule inet cut {hook} {side} eth0 drop",
            )

    def split(self, *runs):
        """These hosts reach each other, and no others."""
        self._run("switch", "ip link add name bridge1 type bridge", "ip link set bridge1 up")
        for run in runs:
            self._run("switch", f"ip link set port{list(self._holders).index(run.folder.name) + 1} master bridge1")

    def reconnect(self, run):
        self._run(run.folder.name, "nft delete table inet cut")

    def kill(self, run):
        """Its peers get no reset either."""
        freeze(run)
        self._run(run.folder.name, "ip link delete eth0")
        super().kill(run)

    def close(self):
        super().close()
        for holder in self._holders.values():
            holder.communicate()

    def _hold(self, name):
        """The namespaces last until the holder's input closes, however the test ends."""
        command = ["unshare", "--net", "--uts", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders[name] = holder
        assert holder.stdout.readline()
        return holder.pid

    def _run(self, name, *commands):
        for command in commands:
            subprocess.run([*self.command_prefix(name), *command.split()], check=True)
