"""Says which of a folder's configs of axolotl and LlamaFactory resolve: python -m scripts.run_configs FOLDER"""

import sys
from pathlib import Path

from shardwright.cli import config
from shardwright.cli.train import Flags
from shardwright.errors import ShardwrightError


def main(folder):
    files, count = sorted(folder.rglob("*.y*ml")), 0
    for file in files:
        try:
            Flags.of(config.merged(str(file), {}, mistakes := []), mistakes)
            count += 1
        except ShardwrightError as error:
            print(str(error).partition("\nThese keys")[0])
    print(f"{count} of {len(files)} resolve.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
