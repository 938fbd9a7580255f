# yaml-language-server: $schema=schemas/params.json
classify:
  # These shape behaviour, so they are part of the bundle. A prompt reads them as `params`.
  params: {}
  # These are only recorded with each run, and a flag overrides them.
  run:
    input: data/items.csv
    concurrency: 8
