"""`python -m onednn_ops`, the same as the `onednn-ops` command."""

import sys

from onednn_ops.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
