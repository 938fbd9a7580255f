# `pinfold deploy` registers these, and `pinfold serve` runs them on this machine.

# Each run fetches the bundle that its channel points at, so a release needs no new deploy.
pull:
  - pinfold.pull: {}

deployments:
  - name: nightly
    entrypoint: flows/triage.py:triage
    schedules:
      - cron: "0 2 * * *"
        timezone: Europe/Berlin
    parameters:
      channel: production
      input: tasks.helpdesk:new_tickets
      output: "var/triage-{scheduled:%Y-%m-%d}.jsonl"
    work_pool: {name: pinfold}

  # This switches automatic rollback on. Its pool's worker needs a releaser's rights.
  - name: watch-triage
    entrypoint: pinfold.watch
    schedules:
      - interval: 300
    parameters: {flow: triage, channel: production, undo: true, reprocess: true}
    concurrency_limit: 1
    work_pool: {name: pinfold-releaser}
