"""A reward that differs within every group, so that no group is skipped. It notes when rank 0 calls it."""

import os
import time


def parity(completion_ids, **_):
    if os.environ.get("RANK", "0") == "0":
        print(time.time(), file=open(os.environ["STEP_TIMES"], "a"), flush=True)  # noqa: SIM115
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
