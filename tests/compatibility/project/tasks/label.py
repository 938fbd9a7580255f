from openai import OpenAI

import pinfold

http = pinfold.http_client()


def label(item: dict, feedback: list[str]) -> str:
    if item["text"] == "function-raises":
        raise ValueError("this ticket cannot be read")
    model = pinfold.model()
    client = OpenAI(base_url=model.base_url, api_key=model.api_key, http_client=http)
    reply = client.chat.completions.create(
        model=model.name,
        messages=[
            {"role": "system", "content": pinfold.prompt("label")},
            *({"role": "user", "content": text} for text in [item["text"], *feedback]),
        ],
        **model.settings,
    )
    return reply.choices[0].message.content
