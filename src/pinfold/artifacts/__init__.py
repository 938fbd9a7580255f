"""Reading the artifacts that people edit: specs, policies, pointers and prompts."""
