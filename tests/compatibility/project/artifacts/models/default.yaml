# Nothing connects to this address: HTTP_PROXY sends each request to the scripted endpoint.
provider: openai
name: scripted-2026-01-01
base_url: http://localhost:9/v1
output_mode: tool
price: {input: 2, output: 8}
