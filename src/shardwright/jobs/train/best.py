"""The best model of a run under --keep-best. It waits in a hidden folder, and each checkpoint links to its files."""

from pathlib import Path

from shardwright.checkpoint import migrations
from shardwright.checkpoint.folder import BEST
from shardwright.models.card import Card
from shardwright.runtime import durable, model_files, output

HIDDEN = f".{BEST}"


def restore(out: Path, checkpoint: Path | None) -> bool:
    """Makes the best model so far that of the checkpoint, or none. Returns whether there is one."""
    hidden = out / HIDDEN
    places = [checkpoint / BEST, *migrations.best_model_folders(checkpoint)] if checkpoint else []
    found = next((place for place in places if any(model_files.is_weights(x.name) for x in place.glob("*"))), None)
    with output.explained(out):
        if found is None:
            durable.remove(hidden)
        elif found.resolve() != hidden.resolve():
            with durable.Staging.create(out) as staging:
                # The user may edit a published model, so that one is copied.
                output.copy_model(found, staging.new / HIDDEN, linked=found in places[:2])
                staging.publish([HIDDEN])
    return found is not None


def publish(out: Path, base: Path | None, card: Card) -> None:
    """Publishes the best model as the model of the output folder. `base` is the folder of an adapter's base."""
    with output.owning(out) as owner, owner.staged(base=base) as staging:
        output.copy_model(out / HIDDEN, staging)
        card.write(staging)
    durable.remove(out / HIDDEN)
