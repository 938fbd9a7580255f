"""Real models, through Pydantic AI. A spec's replay never imports these modules."""
