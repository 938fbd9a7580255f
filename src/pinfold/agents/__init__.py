"""From a spec to an agent that answers one item. The only home of Pydantic AI."""
