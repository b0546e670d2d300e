"""The error of a request that gets no worker."""

from llamasup.errors import LlamasupError, ServerError

SHUTTING_DOWN = "The server is shutting down."


class Unavailable(LlamasupError):
    """The model cannot take this request. `diagnosis` has more than a client may be told."""

    def __init__(self, message: str, diagnosis: ServerError | None = None) -> None:
        super().__init__(message)
        self.diagnosis = diagnosis
