model: default
instructions: classify
policy: classify
sees: [text]
output: tasks.schemas:Sentiment
