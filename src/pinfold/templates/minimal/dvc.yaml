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

  # For an input outside data/, add it to the deps. For a function, set `always_changed: true`.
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
