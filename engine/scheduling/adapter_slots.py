"""Which LoRA adapters the device holds.

An adapter keeps its slot while a group holds it. Otherwise the least recently used makes way for
one that is wanted. If none comes free, one takes no younger groups until its own have ended.
"""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import Protocol

from ..errors import RequestError

# The steps for which an adapter waits for a slot to come free before it closes one.
PATIENCE = 64
# An engine with nothing else to do would otherwise keep the GIL from the thread that copies.
_COPY_WAIT_S = 1e-4


class Sender(Protocol):
    """The device's side of the slots."""

    def send(self, name: str | None, slot: int) -> Future[None]:
        """Starts to copy an adapter, behind the steps that are queued. Copies end in order."""


class Adapter:
    """One of the operator's adapters, as the scheduler sees it. Without a slot, that is -1."""

    def __init__(self, slots: "AdapterSlots", name: str | None) -> None:
        self._slots, self.name = slots, name
        # Keeps its jobs' keys apart from others' in the prefix cache.
        self.salt = ascii(name).encode()
        self.slot, self.holders, self.is_arriving = -1, 0, False
        # The last steps in which it was asked for, was let go, and took no new groups.
        self.asked_at = self.used_at = self.closed_at = -1
        self.steps_waited = 0

    def ask(self) -> bool:
        """Whether a group may start with it in this step. If not, it is sent for.

        Each step asks for every group that is queued and has no stem, oldest first.
        """
        step = self._slots.step
        if self.closed_at == step:
            return False
        if self.slot < 0 and self.asked_at < step:
            self.steps_waited = self.steps_waited + 1 if self.asked_at == step - 1 else 0
            self._slots.send_for(self)
        self.asked_at = step
        return self.slot >= 0 and not self.is_arriving

    def hold(self) -> None:
        """Keeps it in its slot for a group that has started."""
        self.holders += 1

    def release(self) -> None:
        """Steps that are already queued on the device may still read its slot."""
        self.holders -= 1
        self.used_at = self._slots.step


class AdapterSlots:
    """The host's accounts of the device's `count` slots, in which the first adapters start.

    One whose name is None is for the jobs that name none.
    """

    def __init__(self, names: Iterable[str | None], count: int, sender: Sender) -> None:
        self.adapters, self._sender = {name: Adapter(self, name) for name in names}, sender
        self._resident = list(self.adapters.values())[:count]
        for slot, adapter in enumerate(self._resident):
            adapter.slot = slot
        self._copies: deque[tuple[Adapter, Future[None]]] = deque()
        self.step = 0

    def find(self, name: str | None) -> Adapter | None:
        """A job's adapter. Any thread may call it. Raises RequestError."""
        if name is not None and name not in self.adapters:
            raise RequestError("model", "is none of this worker's LoRA adapters")
        return self.adapters.get(name)

    def begin_step(self) -> None:
        """Follows the copies that have ended."""
        self.step += 1
        while self._copies and wait([self._copies[0][1]], _COPY_WAIT_S).done:
            adapter, copy = self._copies.popleft()
            copy.result()
            adapter.is_arriving = False

    def send_for(self, adapter: Adapter) -> None:
        """Gives it a slot that no older group has asked for or closed in this step, if it can."""
        others = [each for each in self._resident if max(each.asked_at, each.closed_at) < self.step]
        if idle := [each for each in others if not (each.holders or each.is_arriving)]:
            leaving = min(idle, key=lambda each: each.used_at)
            self._copies.append((adapter, self._sender.send(adapter.name, leaving.slot)))
            adapter.slot, adapter.is_arriving, leaving.slot = leaving.slot, True, -1
            self._resident[adapter.slot], adapter.used_at = adapter, self.step
        elif others and adapter.steps_waited >= PATIENCE:
            # Its holders can only fall, so the choice moves only to one that is nearer its end.
            min(others, key=lambda each: each.holders).closed_at = self.step
