"""The environment variables of a job: those of torchrun and SLURM, and those that we set. It imports no torch."""

import atexit
import gc
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

SHARE_DEVICES = "SHARDWRIGHT_SHARE_DEVICES"  # set to 1, it lets several ranks use one accelerator

# glibc otherwise maps and unmaps every large tensor, and the page faults cost up to a fifth of a CPU step.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}
# oneDNN keeps up to a megabyte for each shape of a bfloat16 product, and every packed batch has new shapes.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the steps of SLURM's batch script and interactive shell


@contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector from imports, which make a million objects and no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_collect_triton)


def _collect_triton() -> None:
    """Triton lists its uncollected objects as leaks at exit. Without it, we save the second that collecting takes."""
    if "triton" in sys.modules:
        gc.unfreeze()


def job_size() -> int | None:
    """Returns the world size of the job that this process already belongs to, or None."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_initialized():
        return int(dist.get_world_size())
    if "RANK" not in os.environ:
        os.environ.update(from_slurm(os.environ))
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return int(os.environ["WORLD_SIZE"])
    return None


def from_slurm(env: Mapping[str, str]) -> dict[str, str]:
    """Returns torchrun's variables for a task of `srun`.

    A single task, or an allocation's shell, gets none and starts ranks of its own.
    """
    size, step = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1))), env.get("SLURM_STEP_ID")
    is_shell = env.get("ENVIRONMENT") == "BATCH" if step is None else not 0 <= int(step) < FIRST_SPECIAL_STEP
    if size < 2 or "SLURM_PROCID" not in env or is_shell or "SLURM_PTY_PORT" in env:
        return {}
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST") or "localhost"
    found = {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": env.get("SLURM_LOCALID", "0"),
        "GROUP_RANK": env.get("SLURM_NODEID", "0"),
        "MASTER_ADDR": env.get("MASTER_ADDR") or re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0],
        "MASTER_PORT": env.get("MASTER_PORT")
        or str(20000 + (int(env.get("SLURM_JOB_ID", 0)) * 7 + int(step or 0)) % 9973),
    }
    listed = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
    counts = [count for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(times or 1))]
    if int(found["GROUP_RANK"]) < len(counts):
        found["LOCAL_WORLD_SIZE"] = counts[int(found["GROUP_RANK"])]
    return found


def was_restarted() -> bool:
    """Whether torchrun or SLURM says that it has restarted this job."""
    return any(os.environ.get(name, "0") != "0" for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def may_be_restarted() -> bool:
    """Whether torchrun is allowed to restart this job.

    It does not count a restart that it makes because a host came or went.
    """
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
