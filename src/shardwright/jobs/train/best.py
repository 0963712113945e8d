"""The best model of a run under --keep-best. It waits in a hidden folder, and each checkpoint links to its files."""

import shutil
from pathlib import Path

from shardwright.checkpoint.folder import BEST
from shardwright.runtime import model_files, output

HIDDEN = f".{BEST}"


def restore(out: Path, checkpoint: Path | None) -> bool:
    """Makes the best model so far that of the checkpoint, or none. Returns whether there is one."""
    hidden = out / HIDDEN
    # A checkpoint with no copy of its own has the best model beside it: waiting, or published.
    places = [checkpoint / BEST, checkpoint.parent / HIDDEN, checkpoint.parent] if checkpoint else []
    found = next((place for place in places if any(model_files.is_weights(x.name) for x in place.glob("*"))), None)
    with output.explained(out):
        if found is None or found.resolve() != hidden.resolve():
            shutil.rmtree(hidden, ignore_errors=True)
            if found is not None:
                output.copy_model(found, hidden, linked=found in places[:2])
    return found is not None


def publish(out: Path, base: Path | None) -> None:
    """Makes it the model of the output folder. `base` is the folder of an adapter's base."""
    with output.owning(out) as owner, owner.staged(base=base) as staging:
        output.copy_model(out / HIDDEN, staging)
    shutil.rmtree(out / HIDDEN)
