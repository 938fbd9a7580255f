# `pinfold deploy` registers these, and `pinfold serve` runs them on this machine.

# Each run fetches the bundle that its channel points at, so a release needs no new deploy.
pull:
  - pinfold.pull: {}

deployments:
  - name: nightly
    entrypoint: flows/classify.py:classify
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    parameters:
      channel: production
      input: data/items.csv
      output: "var/classify-{scheduled:%Y-%m-%d}.jsonl"
    work_pool: {name: pinfold}
