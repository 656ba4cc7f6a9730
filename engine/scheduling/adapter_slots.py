"""Which LoRA adapters the device holds."""


class Adapter:
    """One of the operator's adapters, as the scheduler sees it."""

    # Keeps its jobs' keys apart from others' in the prefix cache.
    salt: bytes
    slot: int

    def ask(self) -> bool:
        """Whether a group may start with it in this step. If not, it is sent for.

        Each step asks for every group that is queued and has no stem, oldest first.
        """
        raise NotImplementedError

    def hold(self) -> None:
        """Keeps it in its slot for a group that has started."""

    def release(self) -> None:
        """Steps that are already queued on the device may still read its slot."""


class AdapterSlots:
    """The host's accounts of the device's slots."""

    def find(self, name: str | None) -> Adapter | None:
        """A job's adapter. Any thread may call it. Raises RequestError."""
        raise NotImplementedError

    def begin_step(self) -> None:
        """Follows the copies that have ended."""
