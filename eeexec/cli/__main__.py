"""`python -m eeexec.cli` is the `eeplan` command, in the form that `torchrun -m` takes."""

import sys

from eeexec.cli import main

if __name__ == "__main__":
    sys.exit(main())
