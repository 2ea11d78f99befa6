"""`python -m torch_ep`."""

import sys

from torch_ep.cli._main import main

if __name__ == "__main__":
    sys.exit(main())
