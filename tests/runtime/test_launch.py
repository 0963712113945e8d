import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import shardwright as sw


def failing_job(fault, folder, timeout=600.0):
    def main():
        (folder / str(os.getpid())).touch()
        dist.barrier()
        if dist.get_rank() == 1:
            fault()
            return
        dist.all_reduce(torch.ones(1))

    with pytest.raises(Exception) as caught:
        sw.launch(main, ranks=2, device="cpu", timeout=timeout)
    assert not any(psutil.pid_exists(int(file.name)) for file in folder.iterdir())
    return caught.value


@pytest.mark.thorough
def test_two_jobs_at_once_run_closures_on_loopback_and_return_rank_zeros_result():
    def job(base):
        def main(step):
            total = torch.tensor(base + dist.get_rank() * step)
            dist.all_reduce(total)
            return total, os.environ["MASTER_ADDR"], torch.get_num_threads()

        return sw.launch(main, 10, ranks=2, device="cpu")

    threads = int(os.environ.get("OMP_NUM_THREADS", max(1, len(os.sched_getaffinity(0)) // 2)))
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(job, [1, 2])) == [(12, "127.0.0.1", threads), (14, "127.0.0.1", threads)]


def test_the_first_real_error_is_raised_with_its_type_and_rank(tmp_path):
    error = failing_job(lambda: {}["absent"], tmp_path)
    assert type(error) is KeyError
    assert error.__notes__[0].startswith("Raised on rank 1")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        (lambda: sys.exit(0), "rank 1 exited early with status 0"),
        (lambda: None, "rank 1 finished while rank 0 still needed it"),
    ],
)
@pytest.mark.sample(1)
def test_a_rank_that_leaves_is_named(tmp_path, fault, message):
    assert message in str(failing_job(fault, tmp_path))


def test_a_stalled_rank_is_named_at_the_timeout(tmp_path):
    assert "rank 1 stopped answering" in str(failing_job(lambda: time.sleep(1000), tmp_path, timeout=3))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.thorough
def test_no_rank_outlives_the_launcher(number):
    program = """
        import os, signal, time
        import shardwright as sw
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sw.launch(lambda: (os.write(1, b"%d\\n" % os.getpid()), time.sleep(1000)), ranks=2, device="cpu")
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], stdout=subprocess.PIPE) as launcher:
        ranks = [psutil.Process(int(launcher.stdout.readline())) for _ in range(2)]
        launcher.send_signal(number)
        assert launcher.wait(60) != 0
    _, alive = psutil.wait_procs(ranks, 10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_under_torchrun_it_joins_the_job_and_refuses_another_size(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        textwrap.dedent("""
            import os, pathlib, time
            import torch.distributed as dist
            import shardwright as sw

            def slowly(*args, new_group=dist.new_group, **kwargs):
                group = new_group(*args, **kwargs)
                time.sleep(dist.get_rank() / 2)
                pathlib.Path(__file__).with_name(f"connected-{dist.get_rank()}").touch()
                return group

            def connected():  # a rank that left before the others had connected would make them fail
                return len(list(pathlib.Path(__file__).parent.glob("connected-*")))

            dist.new_group = slowly
            try:
                sw.launch(print, ranks=3)
            except sw.ShardwrightError:
                os.write(1, f"{os.environ['RANK']}:{sw.launch(connected, device='cpu')} ".encode())
        """)
    )
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        script,
    ]
    assert sorted(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()) == [
        "0:2",
        "1:None",
    ]


def test_what_cannot_be_sent_to_the_ranks_is_refused():
    with pytest.raises(sw.ShardwrightError, match="cannot be sent"):
        sw.launch(print, (n for n in range(3)), ranks=2)


def test_the_allocator_is_left_alone_where_the_user_has_tuned_it(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    found = sw.launch(lambda: [name for name in os.environ if name.startswith("MALLOC_")], ranks=1, device="cpu")
    assert found == ["MALLOC_MMAP_THRESHOLD_"]


FUNCTION = """
import threading, types, torch, torch.distributed.config, shardwright as sw
LOCK, model = threading.Lock(), types.SimpleNamespace(config=7)
def main():
    with LOCK:
        return torch.distributed.get_rank() + model.config {more}
"""


@pytest.mark.thorough
def test_a_function_from_the_command_line_may_name_torchs_config_modules_and_locks():
    program = FUNCTION.format(more="") + "print(sw.launch(main, ranks=1))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "7\n", done.stderr


@pytest.mark.thorough
def test_a_script_whose_globals_cannot_be_pickled_is_run_again_by_its_ranks(tmp_path):
    ending = "numbers = (n for n in [30])\nif __name__ == '__main__':\n    print(sw.launch(main, ranks=1))"
    (tmp_path / "job.py").write_text(FUNCTION.format(more="+ next(numbers)") + ending)
    done = subprocess.run([sys.executable, tmp_path / "job.py"], capture_output=True, text=True)
    assert done.stdout == "37\n", done.stderr
