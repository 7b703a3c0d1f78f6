"""An engine for a roll call: the members check in, and nothing is built."""

from collections.abc import Sequence

from rankgroups._runtime.engines.base import Built, Step, Venue
from rankgroups._runtime.store.calls import OpenStore, open_stock_store


class NoEngine:
    name = "none"
    chooses_address = reads_store_later = starts_threads = False
    step = 0

    def __init__(self) -> None:
        self.open_store: OpenStore = open_stock_store
        self.terms: tuple[tuple[str, str], ...] = ()
        self.steps: Sequence[Step] = ()

    def prepare(self, address: str) -> None:
        """It has no address."""

    def connect(self, venue: Venue, addresses: list[bytes]) -> None:
        """It has no peer to connect to."""

    def commit(self) -> dict[str, Built]:
        return {}

    def cancel(self) -> None:
        """It holds nothing."""
