"""Peak memory where the first item's reply is held back until the last item has been asked."""

import sys
import threading
from collections import deque

from rig import Table, rigged

from harness.endpoint import Endpoint
from harness.projects import Project

SIZES = (10_000, 1000)


def holding_the_first_of(count):
    last_asked = threading.Event()

    def script(request):
        if request.text.startswith(f"Customer {count - 1} "):
            last_asked.set()
        if request.text.startswith("Customer 0 "):
            assert last_asked.wait(500), "the straggler held the others back"
        return {"label": "positive"}

    return script


def main():
    table, peaks = Table(), []
    with rigged() as rig, Endpoint() as endpoint:
        project = Project.init(rig.folder / "straggler", "--template", "minimal")
        project.point_at(endpoint)
        project.edit("params.yaml", "concurrency: 8", "concurrency: 32\n    timeout: 600")
        project.write(
            "artifacts/policies/classify.yaml", "{max_not_accepted: 0, limits: {seconds: 600}}"
        )
        project.build()
        for size in SIZES:
            endpoint.script, endpoint.requests = holding_the_first_of(size), deque(maxlen=1)
            peaks.append(rig.pinfold(project, "run", "--input", rig.items(size)).megabytes)
    table.row("10,000 items behind a straggler, against 1,000", *peaks, "MB", at_most=1.3)
    return table.exit_status


if __name__ == "__main__":
    sys.exit(main())
