"""Showing a run's versions in the Prefect UI. The store is the truth, so this may fail."""

import re

import httpx
from prefect import get_client
from prefect.artifacts import create_table_artifact
from prefect.context import FlowRunContext
from prefect.exceptions import PrefectException

from pinfold.engine.job import Job
from pinfold.log import logger


def show_versions(job: Job) -> None:
    context, plan = FlowRunContext.get(), job.plan
    if context is None or context.flow_run is None:
        return
    tags = {*context.flow_run.tags, f"bundle:{plan.bundle_id}", f"run:{plan.run_id}"}
    if tags == set(context.flow_run.tags):  # An earlier try has shown them.
        return
    versions = [
        {"kind": file.kind, "name": file.name, "md5": file.md5, "sha256": file.sha256}
        for file in job.bundle.manifest.artifacts
    ]
    try:
        with get_client(sync_client=True) as client:
            client.update_flow_run(context.flow_run.id, tags=sorted(tags))
        create_table_artifact(
            versions,
            key=re.sub("[^a-z0-9]+", "-", f"{plan.flow.lower()}-versions"),
            description=f"Run `{plan.run_id}` on bundle `{plan.bundle_id}`, "
            f"commit `{plan.commit}`{' with uncommitted edits' if plan.dirty else ''}",
        )
    except (PrefectException, httpx.HTTPError) as error:
        logger.warning(f"the Prefect UI will not show this run's versions ({type(error).__name__})")
