"""What each agent must give back."""

from pydantic import BaseModel, ConfigDict, Field


class Label(BaseModel):
    model_config = ConfigDict(extra="forbid")

    intent: str


class Reply(BaseModel):
    model_config = ConfigDict(extra="forbid")

    article: str = Field(description="The id of the help article that the answer comes from.")
    answer: str = Field(min_length=60, max_length=300)
