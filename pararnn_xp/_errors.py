class Error(Exception):
    """The base of every error that this library raises."""


class InputError(Error, ValueError):
    """An argument, or what the step returned, is not valid."""


class TraceError(Error, TypeError):
    """The step does something that a recurrence's step may not: it branches on a value, or is random."""


class LimitError(Error, ValueError):
    """The job is past a documented limit."""


class BackendError(Error, RuntimeError):
    """The backend is missing, or cannot do what was asked of it."""


class Untraceable(Error, TypeError):
    """The step calls something that the tracer does not know. It then runs on real arrays."""


class NeedsLoop(Untraceable):
    """The step means something that only the loop gives it, so no method may iterate on it."""


class NoKernelWarning(UserWarning):
    """A step runs without a generated kernel, which can be a hundred times slower. The message says why."""
