"""Who a request comes from."""

from dataclasses import dataclass
from typing import Literal

Role = Literal["admin", "member"]
TOKEN_PREFIX = "fml_"
"""Every account's token starts with it."""


@dataclass(frozen=True)
class Caller:
    user: str | None
    """None for the home's token, whose requests name their user themselves."""
    role: Role | None
    """That of the account. None for the home's token, and for the tokens that stem from it."""
    via: Literal["token", "browser", "job"] = "token"

    @property
    def is_member(self) -> bool:
        return self.role == "member"

    @property
    def member(self) -> str | None:
        """The name, of a member."""
        return self.user if self.is_member else None

    def may_read(self, owner: str, private: bool) -> bool:
        return not (private and self.is_member and owner != self.user)
