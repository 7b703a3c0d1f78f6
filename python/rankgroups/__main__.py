import sys

from rankgroups._tools.cli import main

sys.exit(main())
