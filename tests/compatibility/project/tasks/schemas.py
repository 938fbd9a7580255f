from typing import Literal

from pydantic import BaseModel


class Label(BaseModel):
    topic: Literal["delivery", "other"]


class Reply(BaseModel):
    answer: str
    article: str
    days: int
    tone: str
