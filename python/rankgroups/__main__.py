import sys

from rankgroups.cli import main

sys.exit(main())
