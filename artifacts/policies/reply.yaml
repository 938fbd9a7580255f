# yaml-language-server: $schema=../../schemas/policy.json
limits: {model_calls: 2, tool_calls: 0, tokens: 4000, seconds: 600}
tools: [look_up_customer]
checks:
  real-citation:
    use: pinfold.checks:cited
    options: {field: output.article}
  no-other-customer:
    use: pinfold.checks:no_leaks
    options: {patterns: ['C-\d+']}
repairs: 1
actions:
  route_ticket: {max_per_run: 1000}
max_not_accepted: 0.2
