"""Whole jobs: how ranks find their devices and each other, and whom a stall is blamed on."""

import os
import socket
import textwrap
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardwright.runtime import devices, private
from shardwright.runtime.comm import watchdog
from tests.simulated import build
from tests.support import cli, jobs, oracle, tiny
from tests.support.equal import assert_close

pytestmark = pytest.mark.simulated


def run_ranks(variables, program, environment, *arguments):
    """Starts a process for each set of variables, as srun does, and gives each one's status and standard error."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(
                jobs.running("-c", textwrap.dedent(program), *arguments, env=environment | shared | own)
            )
            for own in variables
        ]
        return [(task.communicate(timeout=120)[1], task.returncode) for task in tasks]


def slurm_tasks(visible):
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_TASKS_PER_NODE": "2"}
    return [
        step | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "SIMULATED_VISIBLE_DEVICES": devices}
        for rank, devices in enumerate(visible)
    ]


@pytest.mark.parametrize(("visible", "refused"), [(["2", "3"], False), (["2", "2"], True)])
@pytest.mark.thorough
def test_tasks_that_each_see_one_gpu_run_unless_it_is_the_same_one(environment, visible, refused):
    program = """
        import torch, torch.distributed as dist, shardwright as sw
        sw.launch(lambda: dist.all_reduce(torch.ones(1, device="sim")))
    """
    for said, status in run_ranks(slurm_tasks(visible), program, environment):
        assert status == refused, said
        assert ("2 ranks need 2 sim devices, and this host has 1" in said) == refused


@pytest.mark.thorough
def test_saving_is_safe_as_the_first_call_on_the_users_own_group(environment, folder_of, tmp_path):
    """Three ranks, so that each send leaves one out. The same send on a new group of the user's shows the rule."""
    program = """
        import os, sys, torch, torch.distributed as dist, transformers, shardwright as sw
        from torch.distributed.fsdp import fully_shard

        torch.accelerator.set_device_index(rank := int(os.environ["RANK"]))
        dist.init_process_group(dist.get_default_backend_for_device("sim"))
        sw.save(fully_shard(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])), sys.argv[2])
        group, x = dist.new_group(), torch.ones(1, device="sim")
        try:
            if rank < 2:
                dist.batch_isend_irecv([dist.P2POp(dist.isend if rank else dist.irecv, x, 1 - rank, group)])[0].wait()
            else:
                dist.all_reduce(x, group=dist.new_group())
        except dist.DistBackendError as error:
            print(error, file=sys.stderr)
    """
    ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "3"} for rank in range(3)]
    for said, status in run_ranks(ranks, program, environment, folder_of(), tmp_path):
        assert status == 0, said
        assert "calls out of order" in said and "the first call of group" in said
    ids = tiny.ids(1, 9)
    assert_close(oracle.load_whole(tmp_path)(ids).logits, oracle.load(folder_of())(ids).logits, "logits")


STALL = """
    import time, torch, torch.distributed as dist, shardwright as sw
    from shardwright.runtime.comm import collectives

    def main():
        world, x = collectives.everyone(), torch.ones(1, device="sim")
        if dist.get_rank() == 0:
            collectives.send_receive([], [(1, x)], world).wait()
        elif dist.get_rank() == 1:  # it is what rank 0 waits for, but only because it waits too
            time.sleep(3)
            collectives.send_receive([], [(2, x)], world).wait()
        time.sleep(1000)

    sw.launch(main, ranks=3, timeout=5)
"""


@pytest.mark.thorough
def test_the_rank_that_stalls_is_named_and_not_those_that_wait_for_it(environment):
    ((said, status),) = run_ranks([{}], STALL, environment)
    assert status == 1
    assert "JobError: rank 2 stopped answering, and rank 0 gave up after 5 seconds" in said


@pytest.mark.thorough
def test_a_rank_that_compiles_is_waited_for_beyond_the_timeout_and_then_no_longer(environment):
    program = """
        import sys, time, torch, torch.distributed as dist, shardwright as sw
        from shardwright.runtime.comm import collectives, job

        def main():
            world, x = collectives.everyone(), torch.ones(1, device="sim")
            if dist.get_rank():
                with job.compiling():
                    time.sleep(9)
            collectives.all_reduce(x, world).wait()
            print("compiled", file=sys.stderr, flush=True)
            time.sleep(1000) if dist.get_rank() else collectives.all_reduce(x, world).wait()

        sw.launch(main, ranks=2, timeout=4)
    """
    ((said, _),) = run_ranks([{}], program, environment)
    assert said.count("compiled") == 2
    assert "JobError: rank 1 stopped answering, and rank 0 gave up after 4 seconds" in said


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ("", ["expandable_segments:True"]),
        ("max_split_size_mb:64", ["max_split_size_mb:64,expandable_segments:True"]),
        ("expandable_segments:False", []),
    ],
)
def test_segments_are_expandable_unless_the_user_says_otherwise(on_accelerator, theirs, expected):
    def main():
        with (
            patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF=theirs),
            patch.object(private, "set_allocator", wraps=private.set_allocator) as setting,
        ):
            devices.claim("sim", dist.get_rank(), 2)
        return [call.args[0] for call in setting.call_args_list]

    assert on_accelerator(2, main) == [expected] * 2


@pytest.mark.thorough
def test_a_stall_in_the_users_own_collective_names_the_rank_that_outlives_the_abort(environment):
    program = """
        import time, torch, torch.distributed as dist, shardwright as sw
        main = lambda: time.sleep(1000) if dist.get_rank() else dist.all_reduce(torch.ones(1, device="sim"))
        sw.launch(main, ranks=2, timeout=1)
    """
    ((said, _),) = run_ranks([{}], program, environment)
    assert "Watchdog caught collective operation timeout" in said
    assert "rank 0 was killed by SIGABRT. If it wrote above that a collective timed out, then rank 1 stopped" in said


def test_a_stream_that_stands_at_a_collective_is_a_wait_although_the_host_has_gone_on(monkeypatch):
    """The simulated device makes the host wait, and a GPU does not. So here the events are stand-ins."""
    events, errors = iter([True, False]), []
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=next(events).__bool__))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    dog = watchdog.Watchdog(dist.HashStore(), torch.device("cuda", 0), 0.2, errors.append)
    for stalls in (False, True):
        with dog.waiting(on_device=True):
            pass
        deadline = time.monotonic() + (30 if stalls else 3)
        while not errors and time.monotonic() < deadline:
            time.sleep(0.05)
        assert ["rank 1 stopped answering" in str(error) for error in errors] == [True] * stalls


HOSTS = """
set -e
ip link set lo up; hostname localhost
unshare -n sleep 600 & other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add wire type veth peer name wire netns $other
ip addr add 10.0.0.1/24 dev wire; ip link set wire up
nsenter -t $other -n sh -c "ip link set lo up; ip addr add 10.0.0.2/24 dev wire; ip link set wire up"
export WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_PORT=29400
RANK=1 LOCAL_RANK=1 MASTER_ADDR=10.0.0.1 nsenter -t $other -n "$@" & second=$!
RANK=0 LOCAL_RANK=0 MASTER_ADDR=localhost "$@"
wait $second
"""


@pytest.mark.thorough
def test_hosts_whose_names_lead_to_loopback_find_each_other(environment):
    jobs.needs_namespaces("-rnu")
    program = """
        import os, shardwright as sw
        from shardwright.runtime.comm import control
        print(sw.launch(lambda: control.gather("test", os.environ["GLOO_SOCKET_IFNAME"])))
    """
    environment.pop("GLOO_SOCKET_IFNAME", None)
    before = ["unshare", "-rnu", "sh", "-c", HOSTS, "sh"]
    with jobs.running("-c", textwrap.dedent(program), before=before, env=environment) as process:
        printed, said = process.communicate(timeout=120)
    assert "['wire', 'wire']" in printed, said


@pytest.mark.thorough
def test_two_ranks_share_one_gpu_for_a_check_and_not_for_training(environment, folder_of):
    environment |= build.environment(devices=1)
    report = cli.report("check", "--layout", "ring=2", "--mode", "correctness", env=environment)
    assert report["passed"] and any("Ranks share a device" in note for note in report["notes"])
    said = cli.run("train", folder_of(), "--data", "random", "--ranks", 2, status=2, env=environment).stderr
    assert "2 ranks need 2 sim devices, and this host has 1" in said
