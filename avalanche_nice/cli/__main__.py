import sys

from avalanche_nice.cli import main

if __name__ == "__main__":
    sys.exit(main())
