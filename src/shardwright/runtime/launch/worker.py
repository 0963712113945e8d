"""The program of a rank that `launch` started: `worker.py FOLDER LIFELINE [SERVER]`, the last two descriptors."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path


def _exit_with_launcher(lifeline: int, folder: Path) -> None:
    os.read(lifeline, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _sendable(error: BaseException, rank: str) -> BaseException:
    import cloudpickle

    from shardwright.errors import JobError

    if isinstance(error, SystemExit):
        return JobError(f"rank {rank} exited early with status {error.code or 0}")
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def main() -> None:
    """Joins the job, runs the launcher's function, and leaves the result or the error in the launcher's folder."""
    # Ctrl-C and a hang-up reach the whole process group. The launcher answers them for all, by stopping the ranks.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    folder, rank = Path(sys.argv[1]), os.environ["RANK"]
    lifeline, *server = (int(fd) for fd in sys.argv[2:])
    threading.Thread(target=_exit_with_launcher, args=(lifeline, folder), daemon=True).start()
    sys.path[:], sys.argv[:], device, timeout, work = pickle.loads((folder / "work").read_bytes())

    from shardwright.runtime import environment

    with environment.importing():
        import cloudpickle

        from shardwright.runtime import logs
        from shardwright.runtime.comm import job, watchdog
        from shardwright.runtime.launch import sending
        from shardwright.runtime.launch.launcher import Outcome

    logs.set_up(own_process=True)
    logs.outlive_readers()

    def leave(outcome: bytes) -> None:
        partial = folder / f"partial-{rank}"
        partial.write_bytes(outcome)
        partial.rename(folder / f"outcome-{rank}")

    def fail(error: BaseException) -> None:
        stack = "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
        echo = job.is_lost_contact(error)
        leave(cloudpickle.dumps(Outcome(time.monotonic(), error=_sendable(error, rank), stack=stack, echo=echo)))
        watchdog.abandon()

    try:
        job.start(device, timeout, server[0] if server else None, fail)
        fn, args = sending.deserialize(work)
        value = fn(*args)
        outcome = sending.serialize_result(Outcome(time.monotonic(), value if rank == "0" else None))
        job.finish()
    except BaseException as error:
        fail(error)
    else:
        leave(outcome)


if __name__ == "__main__":
    main()
