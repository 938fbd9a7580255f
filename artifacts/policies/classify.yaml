# yaml-language-server: $schema=../../schemas/policy.json
limits: {model_calls: 2, tool_calls: 0, tokens: 4000, seconds: 600}
rules:
  known-intent:
    require: output.intent in params.intents
    message: Choose one of the listed intents.
repairs: 1
max_not_accepted: 0.2
