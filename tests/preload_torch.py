"""What the fork server of whole programs does, once the harness has imported torch."""

import gc

gc.freeze()
