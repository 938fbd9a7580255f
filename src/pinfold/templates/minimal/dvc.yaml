stages:
  # A bundle is what this stage depends on.
  bundle:
    cmd: pinfold build bundle
    deps:
      - artifacts
      - flows
      - requirements.lock
      - tasks
    params:
      - classify.params
    outs:
      - build/bundle

  # Add an input file from outside data/ to the deps. A function or a database needs no dep.
  run:
    cmd: pinfold run classify --reuse --out build/results.jsonl --metrics build/metrics.json
    deps:
      - build/bundle
      - data
    params:
      - classify.run.input
    outs:
      - build/results.jsonl
    metrics:
      - build/metrics.json
