from typing import Literal

from pydantic import BaseModel, ConfigDict


class Sentiment(BaseModel):
    model_config = ConfigDict(extra="forbid")

    label: Literal["positive", "negative", "neutral"]
