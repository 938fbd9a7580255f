max_not_accepted: 0.8
rules:
  known-topic: output.topic != "other"
