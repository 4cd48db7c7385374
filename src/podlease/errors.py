"""The controller's one exception tree. Errors are told apart by type, never by their text."""

from typing import Self


class PodleaseError(Exception):
    """Base of every error that podlease raises on purpose."""


class InputError(PodleaseError, ValueError):
    """Bad input or settings, found before anything was rented. The message names the cause and the fix."""

    # The keys lead to the field of the job that is at fault, such as ("gpu", "type"), if one is.
    keys: tuple[str | int, ...] = ()
    # This is the message without the place that `at` puts before it.
    detail: str | None = None

    @classmethod
    def at(cls, place: str, keys: tuple[str | int, ...], detail: str) -> Self:
        """An error about one field of a job, which is written at `place`, such as `job.yaml:7`."""
        error = cls(f"{place}: {detail}")
        error.keys, error.detail = keys, detail
        return error


class NotFoundError(InputError):
    """No such job, artifact or tier."""


class ForbiddenError(InputError):
    """Only an administrator may do this."""


class MissingRoutingError(InputError):
    """A tier has no `ModelRouting` row."""


class FaultError(PodleaseError):
    """Something that went wrong with a job under way. The subclass says whose fault it is."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


class JobError(FaultError):
    """The job's own fault, or one that no other pod would mend. Never retried."""


class HostError(FaultError):
    """This pod's fault: another pod may do better."""


class NetworkError(PodleaseError):
    """A provider, pod, bucket or database gave no usable answer: wait, and try the same thing again."""


class PodRestartedError(PodleaseError):
    """The pod's container came back without its disk, and must be given its work again."""


class SupersededError(PodleaseError):
    """Another controller has taken the job. This one walks away and deletes nothing."""


class ReleaseUnconfirmedError(PodleaseError):
    """The provider has not confirmed that a pod is gone, so it may still be billing."""


class CommandError(PodleaseError):
    """A command run on a pod exited with a code other than 0."""

    def __init__(self, exit_code: int, output: str) -> None:
        super().__init__(f"the command exited with code {exit_code}: {output[-2000:]}")
        self.exit_code = exit_code
        self.output = output


def unreleased(job_id: int, cause: PodleaseError) -> ReleaseUnconfirmedError:
    """The error for an outage that leaves it open whether a job's pod is gone."""
    return ReleaseUnconfirmedError(
        f"{cause}\nJob {job_id}'s pod is not confirmed gone, so it may still be billing. "
        "`podlease reap` looks for it, and with --any-owner needs no database."
    )


def missing_extra(extra: str, feature: str) -> InputError:
    """The error for a feature whose optional dependencies are not installed."""
    return InputError(
        f"{feature} needs podlease's `{extra}` extra. "
        f'In a checkout, run: pip install ".[{extra}]". From git: pip install "podlease[{extra}] @ git+URL"'
    )


def is_outage(error: PodleaseError) -> bool:
    """Whether something gave no answer. On the command line that can count as a bad setting, but not on a server."""
    return isinstance(error, NetworkError) or isinstance(error.__cause__, NetworkError | TimeoutError)
