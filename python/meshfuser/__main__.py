"""`python -m meshfuser` is the `meshfuser` command."""

import sys

from meshfuser._cli import main

sys.exit(main())
