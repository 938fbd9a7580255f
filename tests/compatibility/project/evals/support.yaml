cases: data/cases.csv
expect:
  on-time: output.days == 3
threshold: 0.2
target: 0.95
