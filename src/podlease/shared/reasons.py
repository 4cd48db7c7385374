"""Why a job, or one of its pods, ended. The values are stored and shown to users, so none may change."""

from enum import StrEnum


class Reason(StrEnum):
    """The reason that a job or a lease ended with. A job that completed has none."""

    # The host's fault: another pod may do better.
    BAD_HOST = "bad_host"
    POD_LOST = "pod_lost"
    POD_UNREACHABLE = "pod_unreachable"
    STUCK = "stuck"
    LLM_ERRORS = "llm_errors"
    SLOW_POD = "slow_pod"
    OUTBID = "outbid"  # a spot pod was taken away, which uses up no swap

    # The job's own end.
    ENGINE_FAILED = "engine_failed"
    SETUP_FAILED = "setup_failed"
    IMAGE_FAILED = "image_failed"
    MODEL_FAILED = "model_failed"
    INPUT_UNAVAILABLE = "input_unavailable"  # a file at a location is gone, refused or changed
    TIMEOUT = "timeout"
    BUDGET = "budget"
    CANCELLED = "cancelled"
    LEASE_EXPIRED = "lease_expired"
    RESULTS_INCOMPLETE = "results_incomplete"  # the engine succeeded, but some outputs did not come home
    TOO_MANY_FAILED = "too_many_failed"  # more of a batch's rows failed than `max_failed` allows
    TRIAL_FAILED = "trial_failed"

    # No pod could be rented.
    NO_CAPACITY = "no_capacity"
    NO_BALANCE = "no_balance"
    PROVIDER_REFUSED = "provider_refused"
    PROVIDER_UNREACHABLE = "provider_unreachable"

    # The controller could not go on.
    SECRET_MISSING = "secret_missing"
    STORAGE_UNREACHABLE = "storage_unreachable"
    STORAGE_DAMAGED = "storage_damaged"
    WORKER_SETTINGS = "worker_settings"
    TERMINATED = "terminated"
    INTERNAL_ERROR = "internal_error"

    # Only a lease ends for these reasons.
    COMPLETED = "completed"
    REPLACED = "replaced"
    UNANSWERED = "unanswered"  # its create got no clear answer, and no pod showed up in time
    OVER_PRICE = "over_price"
    WRONG_COUNTRY = "wrong_country"
    ERROR = "error"


# A pod that ends for one of these is replaced, and uses up one of the job's swaps.
SWAP_REASONS = (
    Reason.BAD_HOST,
    Reason.POD_LOST,
    Reason.POD_UNREACHABLE,
    Reason.STUCK,
    Reason.LLM_ERRORS,
    Reason.SLOW_POD,
)
# A pod that ends for one of these was given up with its work undone, so part of its cost is lost.
LOST_REASONS = (
    *SWAP_REASONS,
    Reason.OUTBID,
    Reason.LEASE_EXPIRED,
    Reason.REPLACED,
    Reason.UNANSWERED,
    Reason.OVER_PRICE,
    Reason.WRONG_COUNTRY,
)
