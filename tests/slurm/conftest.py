"""A private two-node Slurm cluster on loopback."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import wait_for
from tests.support.ranks import free_port

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey")

# Nodes are named by address, because the first one's name becomes MASTER_ADDR.
# MessageTimeout outlasts KillWait, or Slurm resends a kill, which hits the requeued attempt.
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
SlurmdUser=root
AuthInfo=socket={home}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/ctld.pid
SlurmdPidFile={home}/d-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=10
MessageTimeout=30
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=8000 Gres=gpu:2
NodeName=127.0.0.1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=127.0.0.2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=20
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def slurm(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="session")
def _daemons():
    if not all(map(shutil.which, PROGRAMS)) or os.geteuid() != 0:
        pytest.skip("The Slurm tests need root, and slurmctld, slurmd, slurm-client and munge.")
    # A socket's path must be short, so pytest's folder won't do.
    with tempfile.TemporaryDirectory() as temporary, pytest.MonkeyPatch.context() as patch:
        home = Path(temporary)
        for name in "state", "dev":
            (home / name).mkdir()
        (home / "dev" / "gpu0").symlink_to("/dev/null")
        (home / "dev" / "gpu1").symlink_to("/dev/zero")
        (home / "gres.conf").write_text(f"Name=gpu File={home}/dev/gpu[0-1]\n")
        ports = [free_port() for _ in range(3)]
        (home / "slurm.conf").write_text(CONFIG.format(home=home, ports=ports))
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        patch.setenv("OMP_NUM_THREADS", "1")

        subprocess.run(["mungekey", "--create", f"--keyfile={home}/munge.key"], check=True)
        munge_files = ("key", "pid", "log", "seed")
        munged = ["munged", "-F", "--force", f"--socket={home}/munge.sock"]
        munged += [f"--{name}-file={home}/munge.{name}" for name in munge_files]
        nodes = [["slurmd", "-D", "-N", node] for node in ("127.0.0.1", "127.0.0.2")]
        daemons = []
        with (home / "daemons.log").open("w") as log:
            try:
                for words in munged, ["slurmctld", "-D"], *nodes:
                    daemons.append(subprocess.Popen(words, stdout=log, stderr=log))
                    wait_for((home / "munge.sock").exists, seconds=30)
                wait_for(lambda: slurm("sinfo", "-h", "-p", "low", "-o", "%D %t") == "2 idle", 60)
                yield
            finally:
                for daemon in reversed(daemons):
                    daemon.terminate()
                    daemon.wait()


@pytest.fixture
def cluster(_daemons):
    """Yield a function that runs Slurm commands. Then cancel all jobs, or they outlive slurmd."""
    yield slurm
    slurm("scancel", "--user=root")
    wait_for(lambda: not slurm("squeue", "-h"))
