"""`python -m meshfuser` is the `meshfuser` command."""

import sys

from meshfuser._cli.main import main

sys.exit(main())
