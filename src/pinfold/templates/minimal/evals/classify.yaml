# yaml-language-server: $schema=../schemas/suite.json
cases: data/cases.csv
expect:
  right-label: output.label == case.expected
threshold: 0.9
target: 0.97
