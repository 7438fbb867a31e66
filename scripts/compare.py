"""`avalanche-nice compare`, as a script."""

import sys

from avalanche_nice.cli import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
