"""Pixeltable, with a computed column for each step. It takes each item through all the steps.

It paces itself by the provider's headers, and with none it sends one request at a time. It is given
`max_tokens`, or it would reckon on 100,000 a request. It has no setting for concurrency, so the
size of its pool of connections stands for that; the variant `unbounded` leaves it at 2,000. Its
telemetry has no subscriber unless one is installed.
"""

import os

import pixeltable as pxt
from paced_workload import MAX_TOKENS, Work, deliver
from pixeltable.functions import openai, string

work = Work()
os.environ.update(OPENAI_API_KEY="none", OPENAI_BASE_URL=work.base_url)
if work.variant != "unbounded":
    # 0.7.21 looks for this setting in its own section, so OPENAI_MAX_CONNECTIONS is ignored.
    os.environ["PIXELTABLE_OPENAI.MAX_CONNECTIONS"] = str(work.concurrency)

table = pxt.create_table("items", {"item": pxt.String, "text": pxt.String})
text = table.text
for number, prompt in enumerate(work.prompts):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": text}]
    reply = openai.chat_completions(
        messages, model="scripted", model_kwargs={"max_tokens": MAX_TOKENS}
    )
    table.add_computed_column(**{f"reply_{number}": reply})
    answer = table[f"reply_{number}"].choices[0].message.content
    text = string.format("{0}\n{1}", table.text, answer)

table.insert([{"item": item, "text": text} for item, text in work.texts.items()], on_error="ignore")
deliver((row["item"], row["answer"]) for row in table.select(table.item, answer=answer).collect())
