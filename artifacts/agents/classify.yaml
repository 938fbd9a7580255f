# yaml-language-server: $schema=../../schemas/agent.json
model: default
instructions: classify
policy: classify
sees: [text]
retrieve:
  index: examples
  query: "{{ item.text }}"
  k: 3
  as_turns:
    user: "{{ doc.text }}"
    assistant: '{"intent": {{ doc.intent | tojson }}}'
output: tasks.schemas:Label
choices:
  intent: "{{ retrieved | map(attribute='intent') }}"
