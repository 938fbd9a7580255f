instructions: reply
policy: reply
sees: [id, text, words, label]
message: "{{ item.id }}: {{ item.text }}"
lookups:
  plan:
    tool: tasks.world:plan_of
    arguments: {ticket: "{{ item.id }}"}
retrieve: {index: articles, query: "parcel {{ item.text }}", k: 1}
tools: [tasks.world:track, tasks.world:refund]
output: tasks.schemas:Reply
choices:
  tone: "{{ params.tones }}"
