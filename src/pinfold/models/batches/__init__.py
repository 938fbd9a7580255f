"""The batch APIs of OpenAI and Anthropic, and the HTTP requests that go into them."""
