# yaml-language-server: $schema=../../schemas/agent.json
model: default
instructions: reply
policy: reply
sees: [text, customer_id, classify]
lookups:
  customer:
    tool: tasks.tools:look_up_customer
    arguments: {customer_id: "{{ item.customer_id }}"}
retrieve: {index: articles, query: "{{ item.text }}", k: 1}
message: |-
  Ticket: {{ item.text }}

  {% for article in retrieved %}
  Help article {{ article.id }}:
  {{ article.text }}

  {% endfor %}
  What does the help article say? Quote it.
output: tasks.schemas:Reply
choices:
  article: "{{ retrieved | map(attribute='id') }}"
