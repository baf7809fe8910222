"""A private one-node Slurm, from Debian's slurm-wlm and munge, with all its files in one folder."""

import getpass
import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_CONFIG = """\
ClusterName=segrepro
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={state}/munge.socket,cred_expire=30
StateSaveLocation={state}/controller
SlurmdSpoolDir={state}/node
SlurmctldPidFile={state}/slurmctld.pid
SlurmdPidFile={state}/slurmd.pid
SlurmctldLogFile={state}/slurmctld.log
SlurmdLogFile={state}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=4096 State=UNKNOWN
PartitionName=demo Nodes={host} Default=YES PriorityTier=1 State=UP
PartitionName=urgent Nodes={host} PriorityTier=2 State=UP
"""


@contextmanager
def one_node_slurm(state: Path, cpus: int) -> Iterator[None]:
    """Within this, Slurm's commands reach the private cluster. Jobs in `urgent` pre-empt those in `demo`."""
    if absent := [name for name in ("munged", "slurmctld", "slurmd") if not shutil.which(name, path=_PATH)]:
        raise SystemExit(f"Cannot find {', '.join(absent)}. On Debian: apt-get install slurm-wlm munge")
    # Slurm can be told to listen only on its host name's address, but not on any other single one.
    if not ipaddress.ip_address(address := socket.gethostbyname(socket.gethostname())).is_loopback:
        raise SystemExit(f"This host's name resolves to {address}. Map it to 127.0.0.1 in /etc/hosts.")
    _configure(state, cpus)
    munge = [f"--{name}-file={state}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    with ExitStack() as stack:
        os.environ["SLURM_CONF"] = str(state / "slurm.conf")
        stack.callback(os.environ.pop, "SLURM_CONF")
        stack.enter_context(
            _daemon(state, "munged", "--foreground", "--force", f"--socket={state}/munge.socket", *munge)
        )
        wait_until((state / "munge.socket").exists, "munged to start")
        daemons = [stack.enter_context(_daemon(state, name, "-D")) for name in ("slurmctld", "slurmd")]
        wait_until(
            lambda: slurm("sinfo", "-h", "-p", "demo", "-o", "%T") == "idle", f"the node (see {state})"
        )
        for daemon in daemons:
            _check_loopback(daemon)
        stack.callback(_cancel_everything)
        yield


def slurm(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}.")
        time.sleep(0.2)


def _configure(state: Path, cpus: int) -> None:
    for name in ("controller", "node"):
        (state / name).mkdir(parents=True)
    key = state / "munge.key"
    key.touch(mode=0o600)
    key.write_bytes(secrets.token_bytes(128))
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = {"controller_port": first.getsockname()[1], "node_port": second.getsockname()[1]}
    host = socket.gethostname().partition(".")[0]
    config = _CONFIG.format(host=host, user=getpass.getuser(), state=state, cpus=cpus, **ports)
    (state / "slurm.conf").write_text(config)
    # No plugin above uses cgroups, but the v2 plugin would ask systemd for one as it loads.
    (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")


@contextmanager
def _daemon(state: Path, name: str, *arguments: str) -> Iterator[psutil.Popen]:
    with (state / f"{name}.out").open("w") as log:
        # In its own session, so that Ctrl-C leaves it running until the jobs have been cancelled.
        process = psutil.Popen(
            [shutil.which(name, path=_PATH), *arguments], stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for survivor in psutil.wait_procs(family, timeout=15)[1]:
                survivor.kill()


def _check_loopback(daemon: psutil.Popen) -> None:
    for connection in daemon.net_connections():
        if (
            connection.status == psutil.CONN_LISTEN
            and not ipaddress.ip_address(connection.laddr.ip).is_loopback
        ):
            raise SystemExit(f"{daemon.name()} listens on {connection.laddr.ip}, and not on loopback alone.")


def _cancel_everything() -> None:
    if ids := slurm("squeue", "-h", "-o", "%i").split():
        slurm("scancel", *ids)
        wait_until(lambda: not slurm("squeue", "-h"), "the jobs to end")
