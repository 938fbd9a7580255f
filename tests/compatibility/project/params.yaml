support:
  params:
    tones: [warm, formal]
  run:
    input: data/cases.csv
    concurrency: 4
    retries: 0
