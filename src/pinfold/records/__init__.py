"""Every stored format, as Pydantic models. docs/store.md is their specification."""
