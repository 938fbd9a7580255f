stages:
  index:
    cmd: pinfold build indexes
    deps:
      - artifacts/indexes
      - data/articles
      - data/examples.csv
    outs:
      - build/indexes

  # A bundle is what this stage depends on.
  bundle:
    cmd: pinfold build bundle
    deps:
      - artifacts
      - build/indexes
      - data/customers.csv
      - flows
      - requirements.lock
      - tasks
    params:
      - triage.params
    outs:
      - build/bundle

  # For an input outside data/, add it to the deps. For a function, set `always_changed: true`.
  run:
    cmd: pinfold run triage --reuse --out build/results.jsonl --metrics build/metrics.json
    deps:
      - build/bundle
      - data
    params:
      - triage.run.input
    outs:
      - build/results.jsonl
    metrics:
      - build/metrics.json
