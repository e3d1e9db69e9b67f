"""`python -m glmpatch` is the `glmpatch` command."""

import sys

from glmpatch.cli import main

sys.exit(main())
