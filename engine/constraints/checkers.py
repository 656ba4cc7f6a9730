"""The processes that check JSON against schemas, so that no check holds up the engine."""

import queue
import signal

from ..errors import EngineStoppedError, InternalError
from ..request import SentSchema
from ..text.side_process import ProcessDiedError, SideProcess
from . import violations
from .constraint import blamed_on, structure_error
from .limits import MAX_CHECK_BYTES, MAX_CHECK_SECONDS
from .schema import PreparedSchema, prepare_schema
from .sized_cache import SizedCache

# A job uses one at a time, so this many must be slow at once for another to wait.
PROCESSES = 4
# How a check ends its process by taking too much time, memory or stack.
_PAST_A_LIMIT = (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV)


class Checkers:
    """A thread-safe pool of checking processes. Its methods block, and raise RequestError."""

    def __init__(self) -> None:
        # The last one back is the first one out, so a light load starts only one process.
        self._idle: queue.LifoQueue[SideProcess | None] = queue.LifoQueue()
        for _ in range(PROCESSES):
            self._idle.put(None)
        self._admitted = SizedCache[PreparedSchema](16 << 20)
        self._is_closed = False

    def admit(self, schema: SentSchema) -> None:
        """Refuses a schema that no answer could be checked against."""

        def tried() -> PreparedSchema:
            self.find_violation(schema, "null")
            return prepare_schema(schema.text)

        self._admitted.get(schema, tried)

    def find_violation(self, schema: SentSchema, text: str) -> violations.Violation | None:
        with blamed_on(schema.field, schema.tool):
            canonical = prepare_schema(schema.text).canonical
            process, is_spent = self._idle.get(), True
            try:
                if self._is_closed:
                    raise EngineStoppedError("it was closed")
                process = process or SideProcess(violations.confine, hidden=())
                found, is_spent = process.call(violations.check, canonical, text, MAX_CHECK_SECONDS)
                return found
            except violations.MalformedSchemaError as error:
                raise structure_error(f"the schema is invalid or unsupported: {error}") from None
            except ProcessDiedError as error:
                if error.exit_code not in _PAST_A_LIMIT:
                    problem = "the process that checks answers ended; send the job again"
                    raise InternalError("worker", problem) from None
                raise structure_error(
                    f"checking an answer against the schema takes over {MAX_CHECK_SECONDS} s or "
                    f"{MAX_CHECK_BYTES // 10**6} MB; simplify the schema"
                ) from None
            finally:
                if is_spent and process is not None:
                    process.close()
                self._idle.put(None if is_spent else process)

    def close(self) -> None:
        """Ends the processes, once the checks that are running have finished."""
        self._is_closed = True
        for process in [self._idle.get() for _ in range(PROCESSES)]:
            if process is not None:
                process.close()
            self._idle.put(None)
