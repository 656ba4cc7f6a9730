"""A count of what is under way on one event loop."""


class Tally:
    """Counts the `with` blocks that are open on it."""

    count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1
