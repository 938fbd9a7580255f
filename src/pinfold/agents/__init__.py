"""An agent on one item: the spec loop, validation, MCP, budgets and tracing."""
