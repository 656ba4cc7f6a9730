"""The failures that Prong reports in words, with no traceback."""


class RequestError(Exception):
    """One job cannot be answered. The message goes to its caller, so it holds no prompt text."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class EngineStoppedError(RequestError):
    """The engine was closed or has died: the job itself may be sound."""

    def __init__(self, problem: str) -> None:
        super().__init__("engine", problem)


class StartupError(Exception):
    """The engine cannot start. The message is one line that says what to change."""
