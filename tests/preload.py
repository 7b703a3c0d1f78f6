"""What the fork server imports once for all ranks."""

import rankgroups

rankgroups.load_native()
