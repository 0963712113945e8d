"""The held-out sets of a run, and their figures."""

from collections import Counter
from pathlib import Path

from shardwright.data import corpus
from shardwright.data.corpus import Corpus
from shardwright.jobs.train.objectives import Figures, Task
from shardwright.runtime.logs import log
from shardwright.step.objectives import Totals

RANDOM_SEQUENCES = 8


class HeldOut:
    """A run's held-out sets. It warns of documents that are in the training data too."""

    def __init__(self, sets: dict[str, Corpus], trained: Corpus) -> None:
        """`sets` are by the names that the user gave. Each is then known by its stem, unless two have the same."""
        stems = Counter(Path(name).stem for name in sets)
        self.sets = {name if stems[Path(name).stem] > 1 else Path(name).stem: data for name, data in sets.items()}
        for name, data in sets.items():
            if shared := corpus.shared_documents(data, trained):
                total = sum(int((part.lengths > 0).sum()) for part in corpus.sources_of(data))
                log.warning(
                    f"{shared:,} of the {total:,} documents of {name} are also in the training data, so its figures "
                    "are not those of held-out data"
                )

    def sequences(self) -> list[tuple[Corpus, range]]:
        """Returns each set with the indices of its sequences that are scored."""
        return [(data, range(RANDOM_SEQUENCES if data.endless else len(data))) for data in self.sets.values()]

    def figures(self, task: Task) -> Figures:
        """Returns the figures of all the sets together, and with several, each one's as `STEM/NAME`."""
        found = [task.summed(data, indices) for data, indices in self.sequences()]
        figures = task.means(sum(found, Totals()))
        for stem, totals in zip(self.sets, found, strict=True) if len(found) > 1 else ():
            figures |= {f"{stem}/{name}": value for name, value in task.means(totals).items()}
        return figures
