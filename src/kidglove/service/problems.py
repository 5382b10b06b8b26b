"""A refusal or failure, as a client is told of it."""

import errno

from kidglove.errors import KidgloveError, NodeLostError, PolicyError
from kidglove.sandbox.rpc.messages import Ended
from kidglove.sandbox.rpc.opened import TooMuchOpen
from kidglove.service.runner import Gone, NoSuchUser
from kidglove.service.stored_snapshots import StoreError
from kidglove.service.telemetry import log

_STATUS_OF_ERRNO = {
    errno.ENOENT: 404,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), 403),
    **dict.fromkeys((errno.EEXIST, errno.ENOTEMPTY), 409),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), 507),
    **dict.fromkeys((errno.EISDIR, errno.ENOTDIR, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP, errno.E2BIG), 400),
    **dict.fromkeys((errno.EBUSY, errno.ERANGE, errno.ETXTBSY), 400),
}
_LONGEST_MESSAGE = 2000


class Problem(Exception):
    def __init__(self, status: int, message: str, *, retry_after: int | None = None) -> None:
        self.status = status
        self.message = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
        self.retry_after = retry_after
        super().__init__(self.message)


def not_found() -> Problem:
    """The same whether it never was, has ended or is another tenant's."""
    return Problem(404, "the sandbox was not found")


def not_running() -> Problem:
    """The SDK looks for the words "was not found"."""
    return Problem(502, "the sandbox was not found running: it is paused, was killed or has timed out")


def cut_off() -> Problem:
    """In the middle of a stream. On these words, as at E2B, the SDK asks whether the sandbox still runs."""
    return Problem(502, "the connection to the sandbox ended before the stream completed")


def unsupported(what: str) -> Problem:
    return Problem(501, f"kidglove does not support {what}")


def explained(error: Exception) -> Problem:
    match error:
        case Problem():
            return error
        case NodeLostError():
            return Problem(502, "the sandbox was not found running: its node was lost")
        case Gone():
            return not_running()
        case NoSuchUser():
            return Problem(401, str(error))
        case TooMuchOpen():
            return Problem(429, str(error))
        case StoreError():
            log("store_failed", level="error", reason=str(error))
            return Problem(500, "the server's store failed, and nothing has changed: its log says why")
        case BrokenPipeError() | Ended():
            return Problem(400, "the command has ended, or its input is closed: start it with stdin=True")
        case PolicyError():
            return Problem(400, str(error))
        case KidgloveError():
            return Problem(500, str(error))
        case TimeoutError():
            return Problem(504, "the sandbox did not answer in time")
        case OSError():
            subject = f"{error.filename}: " if error.filename else ""
            return Problem(_STATUS_OF_ERRNO.get(error.errno or 0, 500), f"{subject}{error.strerror}")
    log("fault", level="error", error=error)
    return Problem(500, "the server met a fault of its own: its log says where")
