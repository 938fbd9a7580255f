max_not_accepted: 0.8
limits: {model_calls: 3, output_bytes: 200}
tools: [plan_of, track]
tool_rules:
  track:
    own-ticket: arguments.ticket == item.id
checks:
  real-citation:
    use: pinfold.checks:cited
    options: {field: output.article}
rules:
  soon: output.days <= 7
  divisible: 100 / output.days > 0
  polite:
    require: '!output.answer.contains("fool")'
    message: Be polite.
actions:
  refund: {max_per_run: 100}
  archive: {max_per_run: 100}
