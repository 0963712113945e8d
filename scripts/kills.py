"""Kills a rank of one training job again and again, resuming it under another layout each time.

    python -m scripts.kills [COUNT]

Every other kill is aimed at a save. The job must end with the losses of a run that was never stopped.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from shardwright.jobs.train.output import checkpoints
from tests.support import cli, jobs, tiny

LAYOUTS = ["fsdp=2", "tp=2", "ring=2", "pp=2", "ddp=2", "odysseus=2", "ulysses=2", "tpsp=2"]


def main(count):
    chance, saving = random.Random(0), 0
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "model"), Path(scratch, "out")
        tiny.model(intermediate_size=4000).save_pretrained(model)
        for turn in range(count):
            reached, layout = max(checkpoints(out), default=0), LAYOUTS[turn % len(LAYOUTS)]
            options = "--layout", layout, "--save-every", 2, "--keep", 1, "--resume", "--steps", 10**6
            with jobs.running(*jobs.command(model, out, *options)) as process:
                jobs.wait_for(lambda reached=reached: max(checkpoints(out), default=0) > reached, process)
                victim = chance.choice(jobs.ranks(process))
                time.sleep(chance.random() * 0.2)
                if turn % 2:
                    jobs.wait_for(lambda: any(out.glob(".checkpoint-*")), process)
                    time.sleep(chance.random() * 0.03)
                victim.kill()
                said = process.communicate(timeout=30)[1]
            assert process.returncode == 1 and "was killed by SIGKILL" in said, said
            assert not reached or f"checkpoint-{reached}\n" in said, said
            saving += any(out.glob(".checkpoint-*"))
            print(f"killed under {layout}; checkpoints {list(checkpoints(out))}", flush=True)
        steps = max(checkpoints(out)) + 1
        for folder in (out, Path(scratch, "whole")):
            cli.run(*jobs.command(model, folder, "--resume", "--steps", steps)[2:])
        ours, whole = jobs.losses(out), jobs.losses(Path(scratch, "whole"))
        worst = max(abs(ours[step] / whole[step] - 1) for step in whole)
        print(f"{count} kills, {saving} of them during a save; over {steps} steps the losses differ by {worst:.1e}")
        assert worst < 1e-4


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
