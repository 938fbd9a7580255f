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

  run:
    cmd: pinfold run classify --reuse --out build/results.jsonl --metrics build/metrics.json
    deps:
      - build/bundle
      - ${classify.run.input}
    outs:
      - build/results.jsonl
    metrics:
      - build/metrics.json
