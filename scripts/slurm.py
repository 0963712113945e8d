"""Trains under a real SLURM of one node on loopback, requeues the job, and compares its losses with an unbroken run's.

    sudo python -m scripts.slurm

It needs Debian's slurmctld, slurmd, slurm-client and munge. The cluster lives in a temporary folder, and in a network
namespace that has loopback alone. Each task is bound to one GPU, which is a simulated one.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from tests.simulated import build
from tests.support import jobs, tiny

STEPS = 150
CONFIG = """ClusterName=loopback
SlurmctldHost=localhost
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost CPUs=2 Gres=gpu:2
PartitionName=all Nodes=localhost Default=YES
"""
JOB = """#!/bin/sh
#SBATCH --ntasks 2 --gres gpu:2 --requeue --open-mode append
srun --gpu-bind=per_task:1 sh -c 'echo "task $SLURM_PROCID sees GPU $CUDA_VISIBLE_DEVICES" >&2
    SIMULATED_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES exec {command}'
"""


def wait_for(condition: Callable[[], object], what: str, folder: Path, seconds: float = 400) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            logs = "\n".join(f"{file.name}:\n{file.read_text()[-2000:]}" for file in folder.glob("*.log"))
            sys.exit(f"{logs}\nwaited in vain until {what}")
        time.sleep(0.1)


def ask(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()


def start_cluster(folder: Path, stack: ExitStack) -> None:
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")  # any devices will do
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    for command in (munge, ["slurmctld", "-D"], ["slurmd", "-D"]):
        daemon = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        stack.callback(daemon.terminate)
        wait_for((folder / "munge.socket").exists, "munge started", folder, 20)
    wait_for(lambda: ask("sinfo", "--noheader", "--format=%t") == "idle", "the node came up", folder, 60)


def main() -> None:
    # With no address but 127.0.0.1, glibc would tell SLURM that this host has no IPv4.
    for command in ("ip link set lo up", "ip address add 127.0.0.2/8 dev lo", "hostname localhost"):
        subprocess.run(command.split(), check=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        tiny.model().save_pretrained(model := folder / "model")
        options = "--steps", STEPS, "--learning-rate", 1e-4
        unbroken = json.loads(ask(sys.executable, *jobs.command(model, folder / "unbroken", *options)))["losses"]
        start_cluster(folder, stack)

        out = folder / "out"
        command = " ".join([sys.executable, *jobs.command(model, out, *options, "--layout", "ring=2")])
        (folder / "job.sh").write_text(JOB.format(command=command))
        os.environ.update(build.environment(), OMP_NUM_THREADS="1")
        job = ask("sbatch", "--parsable", "--output", folder / "job.log", folder / "job.sh")
        stack.callback(ask, "scancel", job)
        wait_for(lambda: 20 in jobs.losses(out), "step 20", folder, 120)
        ask("scontrol", "requeue", job)
        wait_for(lambda: ask("squeue", "--noheader", "--format=%T") == "PENDING", "the job was requeued", folder)
        stopped = max(jobs.losses(out))
        ask("scontrol", "update", f"JobId={job}", "StartTime=now")  # or it waits two minutes
        wait_for(lambda: not ask("squeue", "--noheader"), "the job ended", folder)

        print(said := (folder / "job.log").read_text())
        losses = list(jobs.losses(out).values())
        error = max(abs(ours / theirs - 1) for ours, theirs in zip(losses, unbroken, strict=True))
        print(
            f"{ask('sinfo', '--version')}: requeued after step {stopped} of {STEPS}; the losses differ by {error:.1e}"
        )
        if (
            error > 1e-4
            or f"checkpoint-{stopped}" not in said
            or "JobState=COMPLETED" not in ask("scontrol", "show", "job", job)
        ):
            sys.exit("the job did not go on from where it stopped")


if __name__ == "__main__":
    if "--inside" not in sys.argv:
        os.execvp("unshare", ["unshare", "--net", "--uts", sys.executable, "-m", "scripts.slurm", "--inside"])
    main()
