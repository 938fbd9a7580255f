"""The deterministic checks that an output must pass before anything sees it."""
