# yaml-language-server: $schema=../../schemas/policy.json
repairs: 1
max_not_accepted: 0.2
