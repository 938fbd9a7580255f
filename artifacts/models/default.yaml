# yaml-language-server: $schema=../../schemas/model.json
# A small model that runs on this machine's CPU and needs no key.
provider: local
name: HuggingFaceTB/SmolLM2-360M-Instruct
revision: a10cc1512eabd3dde888204e902eca88bddb4951
sha256: e6bffe7435d7ddc10fd3b9a9efd429dafbacb1cb17015fb5562664e7532bf86e
settings: {temperature: 0, max_tokens: 150}

# For a hosted model, replace all of the above with, say:
#   provider: openai
#   name: gpt-5.2-2025-12-11
#   api_key_env: OPENAI_API_KEY
