"""The `inputs` and `notify` sections: what a job takes from earlier ones, and who is told of its end."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fetchml_ray.model.spec import fields
from fetchml_ray.model.strict import Section

Occasion = Literal["started", "succeeded", "failed", "cancelled"]
DEFAULT_OCCASIONS: tuple[Occasion, ...] = ("succeeded", "failed")
WEBHOOK_SECRET = "FETCH_ML_WEBHOOK"
"""An address that is written out is kept as the secret of this name."""
_NAMED = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)


class Input(Section):
    job: fields.Label = Field(description="Its id. This job waits for it to succeed.")
    at: fields.MountPoint = Field(
        description="Where in the code its `results/` and `workspace/` appear, read-only."
    )

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: Any) -> Any:
        if not isinstance(data, str):
            return data
        job, colon, at = data.partition(":")
        if not colon:
            raise ValueError(f"write it as ID:PATH, like {job:.12}:earlier")
        return {"job": job, "at": at}


class Notify(Section):
    webhook: str = Field(
        repr=False, description="Its address, or `${NAME}` for a variable of the submitter's."
    )
    when: Annotated[list[Occasion], BeforeValidator(fields.one_or_many)] = Field(
        list(DEFAULT_OCCASIONS),
        description="Any of `started`, `succeeded`, `failed` and `cancelled`. Left out, the middle two.",
    )

    @property
    def secret(self) -> str | None:
        """The name of the variable that has the address, unless that is written out."""
        return named[1] if (named := _NAMED.fullmatch(self.webhook)) else None

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: Any) -> Any:
        return {"webhook": data} if isinstance(data, str) else data

    @field_validator("webhook")
    @classmethod
    def _address_or_name(cls, text: str) -> str:
        if not (_NAMED.fullmatch(text) or is_webhook(text)):
            raise ValueError("expected an address like https://host/path, or ${NAME}")
        return text


def is_webhook(text: str) -> bool:
    return len(text) <= 2000 and bool(re.fullmatch(r"https?://[^\s/?#]+\S*", text))
