"""A project's existing agents: plain functions, Pydantic AI, and SDKs over HTTP."""
