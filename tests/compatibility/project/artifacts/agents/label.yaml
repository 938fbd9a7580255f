function: tasks.label:label
policy: label
sees: [text]
output: tasks.schemas:Label
