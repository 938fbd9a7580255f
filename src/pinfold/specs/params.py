"""A flow's params and run settings."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
)

from pinfold.specs.base import (
    Encoding,
    SchedulerAddress,
    Spec,
)


class RunSettings(Spec):
    """How a run is carried out. Recorded with it, and no part of its bundle."""

    input: str | None = None
    encoding: Encoding = None
    """The encoding of a text table, where it is none of the usual ones."""
    files: tuple[str, ...] = ()
    """The input's columns that hold paths of files, each from the table's folder."""
    output: str | None = None
    output_columns: tuple[str, ...] = ()
    """The input's columns to write beside each result."""
    output_versions: bool = False
    """Add `run_id`, `bundle_id`, `model` and `cost` to a result file. A table always has them."""
    incremental: bool = False
    """Take only the items that are new or changed."""
    retry_errored: Annotated[int, Field(ge=0, le=100)] = 3
    """On how many later incremental runs an item that errored is tried again."""
    actions: bool = True
    """False takes none, as for a staging deployment."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 8
    """Items in progress at once."""
    rate_limit: PositiveFloat | None = None
    """Model requests a minute, for each endpoint and key."""
    token_limit: PositiveFloat | None = None
    """Model tokens a minute, for each endpoint and key."""
    patience: Annotated[float, Field(ge=0)] = 900
    """Seconds to wait for a provider that is throttling, or has answered and then gone down."""
    batch: bool = False
    """Send model requests through the provider's batch API, and wait for the answers."""
    batch_probe: Annotated[int, Field(ge=0)] = 20
    """A step with at least this many requests for a batch first tries one live. 0 tries none."""
    batch_stragglers: Annotated[int, Field(ge=0)] = 0
    """Where no more than this many requests are left to wait for, they go live."""
    batch_live_after: PositiveFloat | None = None
    """Seconds of waiting after which the run cancels its batches, and finishes live."""
    max_wait: Annotated[float, Field(gt=0, le=365 * 86400)] = 7 * 86400
    """Seconds that a run may wait for batches and approvals, from when it first does."""
    timeout: PositiveFloat = 120
    """Seconds that one model request may take."""
    retries: Annotated[int, Field(ge=0, le=20)] = 3
    """How often a model request is sent again after a transient failure."""
    task_runner: Literal["threads", "processes", "dask"] = "threads"
    """Where agent tasks run: in the flow's process, on Prefect's process pool, or on Dask."""
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The most workers to use. The default is one for each core, or all that Dask has."""
    scheduler: SchedulerAddress | None = None
    """The address of Dask's scheduler. With none, a cluster is started on this machine."""


class FlowSection(Spec):
    """A flow's part of params.yaml."""

    params: dict[str, JsonValue] = {}
    run: RunSettings = RunSettings()
