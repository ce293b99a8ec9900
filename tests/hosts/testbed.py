"""Test hosts: network namespaces on a bridge that has no way out. They share the kernel and the files."""

import contextlib
import ctypes
import os
import shutil
import subprocess

import pytest

NETWORK = "10.77.0"
NETWORK6 = "fd77::"

_LIBC = ctypes.CDLL(None, use_errno=True)


def need(*programs):
    """Skips unless there can be test hosts with these programs. Where they are required, it fails."""
    missing = [program for program in ("ip", "nsenter", "unshare", *programs) if not shutil.which(program)]
    reason = f"needs {', '.join(missing)}" if missing else None
    if not reason and subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode != 0:
        reason = "needs root, to make network namespaces"
    if reason:
        (pytest.fail if os.environ.get("SHOAL_REQUIRE_HOSTS") else pytest.skip)(reason)


class Machine:
    """Its namespaces last as long as one process does, which ends with the tests however they end."""

    def __init__(self, name, address):
        self.name, self.address = name, address
        script = 'echo "$0" > /proc/sys/kernel/hostname && ip link set lo up && echo up && exec cat'
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        command = ["unshare", "--net", "--uts", "sh", "-c", script, name]
        self._holder = subprocess.Popen(command, process_group=0, **pipes)  # to outlast a Ctrl-C
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--uts"]

    def run(self, *command, **options):
        return subprocess.run([*self.prefix, *command], check=True, text=True, **options)

    def enter(self):
        """Moves this process there, as between a fork and its exec."""
        for kind in "net", "uts":
            with open(f"/proc/{self.pid}/ns/{kind}") as space:
                if _LIBC.setns(space.fileno(), 0):
                    raise OSError(ctypes.get_errno(), "setns")

    def ip(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(lines) + "\n")

    def traffic(self):
        """The bytes that it has received and sent on the bridge."""
        with open(f"/proc/{self.pid}/net/dev") as devices:
            counts = next(line for line in devices if "eth0:" in line).partition(":")[2].split()
        return int(counts[0]), int(counts[8])

    def drop(self, *others):
        """Silently, all that it gets from them or sends them, until mend()."""
        rules = [
            f"add rule inet cut {chain} {'ip6' if ':' in other.address else 'ip'} {side} {other.address} drop"
            for other in others
            for chain, side in (("in", "saddr"), ("out", "daddr"))
        ]
        self._cut(rules)

    def drop_port(self, port):
        """The same for one of its own TCP ports, whoever is at the other end."""
        self._cut(
            [f"add rule inet cut in tcp dport {port} drop", f"add rule inet cut out tcp sport {port} drop"]
        )

    def _cut(self, rules):
        chains = [
            f"add chain inet cut {chain} {{ type filter hook {chain}put priority 0; }}"
            for chain in ("in", "out")
        ]
        self.run("nft", "-f", "-", input="\n".join(["add table inet cut", *chains, *rules, ""]))

    def mend(self):
        self.run("nft", "flush", "ruleset")

    def throttle(self, rate):
        """Slows what it sends, until hurry(). Small packets pass the queue, so that it loses no probe."""
        need("tc")
        rules = [
            "qdisc add dev eth0 root handle 1: htb default 1",
            f"class add dev eth0 parent 1: classid 1:1 htb rate {rate} quantum 1500",
            "qdisc add dev eth0 parent 1:1 bfifo limit 128k",
            "filter add dev eth0 parent 1: protocol ip u32 match u16 0 0xfc00 at 2 flowid 1:0",  # under 1 KiB
        ]
        self.run("tc", "-batch", "-", input="\n".join([*rules, ""]))

    def hurry(self):
        self.run("tc", "qdisc", "del", "dev", "eth0", "root")

    def processes(self):
        own, found = os.stat(f"/proc/{self.pid}/ns/net").st_ino, []
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if pid != self.pid and os.stat(f"/proc/{pid}/ns/net").st_ino == own:
                    found.append(pid)
        return found

    def kill_all(self):
        """Only these tests have started anything here."""
        while pids := self.processes():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, 9)

    def close(self):
        self.kill_all()
        self._holder.communicate()


class Testbed(contextlib.ExitStack):
    """A login host, and `nodes` named n1, n2 and so on."""

    __test__ = False

    def __init__(self, count, ipv6=False):
        super().__init__()
        self._count, self._ipv6 = count, ipv6
        self._ports = {}  # of the switch, each with its host

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self._switch = self._machine("switch", None)
            self._switch.ip("link add br0 up type bridge")
            self.login = self._plug_in("login", 200)
            self.nodes = [self._plug_in(f"n{number}", number) for number in range(1, self._count + 1)]
            _introduce([self.login, *self.nodes])
            undo.pop_all()
        return self

    def shape(self, megabits):
        """Gives each host's link that many a second in each direction, headers included."""
        need("tc")
        bucket = f"root tbf rate {megabits}mbit burst 128kb latency 20ms"
        for port, machine in self._ports.items():
            machine.run("tc", *f"qdisc replace dev eth0 {bucket}".split())
            self._switch.run("tc", *f"qdisc replace dev {port} {bucket}".split())

    def _machine(self, name, address):
        machine = Machine(name, address)
        self.callback(machine.close)
        return machine

    def _plug_in(self, name, number):
        machine = self._machine(name, f"{NETWORK6}{number}" if self._ipv6 else f"{NETWORK}.{number}")
        self._ports[f"v{number}"] = machine
        self._switch.ip(
            f"link add v{number} type veth peer name eth0 netns {machine.pid}",
            f"link set v{number} master br0 up",
        )
        address = f"{machine.address}/64 dev eth0 nodad" if self._ipv6 else f"{machine.address}/24 dev eth0"
        machine.ip(f"addr add {address}", "link set eth0 up")
        return machine


def _introduce(machines):
    """Test hosts share one kernel's 1,024 learnt neighbours, which 33 of them outgrow. These do not count."""
    macs = {machine: f"02:00:00:00:00:{number:02x}" for number, machine in enumerate(machines, 1)}
    for machine, own in macs.items():
        others = (
            f"neigh replace {other.address} lladdr {mac} dev eth0 nud permanent"
            for other, mac in macs.items()
            if other is not machine
        )
        machine.ip(f"link set eth0 address {own}", *others)
