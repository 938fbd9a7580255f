# yaml-language-server: $schema=../schemas/suite.json
# The default model is tiny, and gets about four labels in five right. Ask more of a hosted one.
cases: data/cases.csv
expect:
  right-intent: outputs.classify.intent == case.expected
threshold: 0.5
target: 0.75
