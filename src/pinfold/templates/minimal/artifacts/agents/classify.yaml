# yaml-language-server: $schema=../../schemas/agent.json
model: default
instructions: classify
policy: classify
sees: [text]
output: tasks.schemas:Sentiment
