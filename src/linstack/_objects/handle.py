"""What `freeze` and `auto_accelerate` return."""

from collections.abc import Callable, Iterable


class Handle:
    def __init__(self, endings: Iterable[Callable[[], object]]) -> None:
        self._endings = endings

    def remove(self) -> None:
        """End its effect."""
        endings, self._endings = self._endings, ()
        for end in endings:
            end()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
