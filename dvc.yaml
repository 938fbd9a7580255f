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

  # Add an input file from outside data/ to the deps. A function or a database needs no dep.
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
