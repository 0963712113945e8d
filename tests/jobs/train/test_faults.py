import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import pytest

import shardwright as sw
from shardwright.jobs.train.output import checkpoints
from shardwright.runtime.environment import from_slurm
from tests.support import cli, jobs, oracle, tiny


def alone(folder, steps, **options):
    sizes = {"length": 16, "batch_size": 2, "steps": steps}
    return sw.train(folder, "random", dtype="float32", schedule="constant", warmup=0, **sizes, **options).losses


@pytest.mark.thorough
def test_sigterm_saves_and_exits_and_a_second_run_stays_out(folder_of, tmp_path):
    with jobs.running(*jobs.command(folder_of(), tmp_path, "--layout", "ring=2", "--steps", 10**6)) as process:
        jobs.wait_for(lambda: jobs.losses(tmp_path), process)
        with pytest.raises(Exception, match="another run is writing"):
            alone(folder_of(), 1, out=str(tmp_path), overwrite=True)
        process.send_signal(signal.SIGTERM)
        step = json.loads(process.communicate(timeout=60)[0])["step"]
    assert (process.returncode, list(checkpoints(tmp_path))) == (143, [step])
    resumed = alone(folder_of(), step + 2, out=str(tmp_path), resume=True)
    assert resumed == pytest.approx(alone(folder_of(), step + 2)[step:], rel=1e-4)


@pytest.mark.thorough
def test_a_full_disk_leaves_the_last_good_checkpoint(folder_of, tmp_path):
    jobs.needs_namespaces("-rm")
    (tmp_path / "disk").mkdir()
    job = shlex.join(
        [sys.executable, *jobs.command(folder_of(), "disk", "--ranks", 2, "--save-every", 2, "--steps", 9)]
    )
    script = f"mount -t tmpfs -o size=900k none disk && {job}; status=$?; cp -r disk out; exit $status"
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "No space left on device" in done.stderr
    assert "checkpoint-2 is whole" in done.stderr
    assert "Traceback" not in done.stderr
    assert [path.name for path in (tmp_path / "out").glob("*checkpoint*")] == ["checkpoint-2"]
    assert alone(folder_of(), 3, out=str(tmp_path / "out"), resume=True) == pytest.approx(
        alone(folder_of(), 3)[2:], rel=1e-4
    )


@pytest.mark.thorough
def test_running_out_of_memory_says_what_to_try(tmp_path):
    tiny.config(hidden_size=9, intermediate_size=1 << 22, num_hidden_layers=1).save_pretrained(tmp_path)
    limited = ["sh", "-c", 'ulimit -d 8000000; exec "$@"', "sh"]
    with jobs.running(
        "-m", "shardwright", "train", tmp_path, "--random-init", "--data", "random", "--device", "cpu", before=limited
    ) as process:
        said = process.communicate()[1]
    assert process.returncode == 1
    assert "ran out of memory. To train, try --grad-checkpoint" in said
    assert "Traceback" not in said


def test_slurms_variables_are_read():
    task = {"SLURM_PROCID": "5", "SLURM_NTASKS": "7", "SLURM_LOCALID": "1", "SLURM_NODEID": "2", "SLURM_STEP_ID": "0"}
    task |= {
        "SLURM_STEP_NODELIST": "gpu-a[07-09,12],b3",
        "SLURM_STEP_TASKS_PER_NODE": "2(x2),3",
        "ENVIRONMENT": "BATCH",
    }
    assert from_slurm(task).items() >= {"RANK": "5", "LOCAL_WORLD_SIZE": "3", "MASTER_ADDR": "gpu-a07"}.items()
    assert from_slurm({key: value for key, value in task.items() if key != "SLURM_STEP_ID"}) == {}
    assert from_slurm(task | {"SLURM_STEP_ID": "4294967290"}) == {}


@pytest.mark.thorough
def test_under_slurm_a_job_trains_and_a_stalled_rank_is_named(folder_of, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = os.environ | {
        "SLURM_NTASKS": "2",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "MASTER_PORT": port,
    }
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = jobs.command(folder_of(), tmp_path, "--steps", 10**6, "--timeout", 5, "--device", "cpu")
    with ExitStack() as stack:
        tasks = [
            stack.enter_context(jobs.running(*command, env=shared | {"SLURM_PROCID": r, "SLURM_LOCALID": r}))
            for r in "01"
        ]
        jobs.wait_for(lambda: 3 in jobs.losses(tmp_path), tasks[0])
        tasks[1].send_signal(signal.SIGSTOP)
        said = tasks[0].communicate(timeout=60)[1]
    assert tasks[0].returncode == 1
    assert "error: rank 1 stopped answering" in said
    assert list(jobs.losses(tmp_path).values())[:3] == pytest.approx(alone(folder_of(), 3), rel=1e-4)


HOSTS = """
set -e
ip link set lo up
unshare -nm sleep 600 & other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add wire type veth peer name wire netns $other
ip addr add 10.0.0.1/24 dev wire; ip link set wire up
nsenter -t $other -n -m sh -c "ip link set lo up; ip addr add 10.0.0.2/24 dev wire; ip link set wire up
    mount -t tmpfs none $MODEL; mount -t tmpfs none $OUT"
python=$1; shift
launch="$python -m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 3 --rdzv-backend c10d"
launch="$launch --rdzv-endpoint 10.0.0.1:29400"
nsenter -t $other -n -m $launch --local-addr 10.0.0.2 --rdzv-conf is_host=0 "$@" & second=$!
$launch --local-addr 10.0.0.1 --rdzv-conf is_host=1 "$@"
wait $second
"""


@pytest.mark.thorough
def test_two_hosts_of_which_one_has_no_files_train_and_resume_by_themselves(folder_of, tmp_path):
    jobs.needs_namespaces("-rnm")
    environment = os.environ | {
        "MODEL": folder_of(),
        "OUT": str(tmp_path),
        "GLOO_SOCKET_IFNAME": "wire",
        "OMP_NUM_THREADS": "1",
    }
    command = jobs.command(
        folder_of(), tmp_path, "--steps", 40, "--save-every", 5, "--layout", "ring=2", "--device", "cpu"
    )
    with jobs.running(*command, before=["unshare", "-rnm", "sh", "-c", HOSTS, "sh"], env=environment) as process:
        jobs.wait_for(lambda: checkpoints(tmp_path), process)
        (second,) = [rank for rank in jobs.ranks(process) if rank.environ().get("RANK") == "1"]
        second.kill()
        said = process.communicate(timeout=200)[1]
    assert process.returncode == 0, said
    assert "rank 0 reads it for all" in said
    assert "resuming from" in said
    assert list(jobs.losses(tmp_path).values()) == pytest.approx(alone(folder_of(), 40), rel=1e-4)
    oracle.load_whole(tmp_path)


@pytest.mark.thorough
def test_five_rows_or_one_on_two_ranks_end_and_an_empty_file_is_an_error(on_ranks, folder_of, tmp_path):
    for count in (5, 1):
        (tmp_path / "rows.json").write_text(json.dumps([{"input_ids": row.tolist()} for row in tiny.ids(count, 16)]))
        job = partial(sw.train, folder_of(), tmp_path / "rows.json", dtype="float32", length=16, batch_size=2)
        losses = on_ranks(2, job.func, *job.args, **job.keywords)[0].losses
        assert len(losses) == (count + 1) // 2
        assert losses == pytest.approx(job().losses, rel=1e-4)
    (tmp_path / "rows.json").write_text("")
    assert "has no token to predict" in cli.refusal("train", folder_of(), "--data", tmp_path / "rows.json")
