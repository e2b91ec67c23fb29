"""Our errors, as the ones that the specification names."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from a2a.utils import errors as a2a

from hailwire.rpc import errors as ours

log = logging.getLogger(__name__)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except a2a.A2AError:
        raise
    except ours.NotFound as error:
        raise a2a.TaskNotFoundError(str(error)) from None
    except ours.ResourceExhausted as error:
        kind = a2a.InvalidParamsError if error.retry_seconds is None else a2a.InternalError
        raise kind(str(error)) from None
    except (ours.InvalidArgument, ours.OutOfRange) as error:
        raise a2a.InvalidParamsError(str(error)) from None
    except ours.FailedPrecondition as error:
        raise a2a.UnsupportedOperationError(str(error)) from None
    except ours.Error as error:
        raise a2a.InternalError(str(error)) from None
    except Exception:
        log.exception("an A2A request failed")
        raise a2a.InternalError("the request failed unexpectedly; the log has the cause") from None


def check_version(version: str, is_old: bool = False) -> None:
    """Only the major and minor numbers count."""
    if ".".join(version.strip().split(".")[:2]) not in (("", "0.3") if is_old else ("1.0", "1")):
        raise a2a.VersionNotSupportedError(
            f"A2A version {version[:20] or '0.3'} is not served here; use 1.0"
        )
