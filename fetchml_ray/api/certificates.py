"""The route by which a machine that joins gets its certificate. It checks its own token."""

import hmac
from contextlib import suppress

from fastapi import APIRouter, Request, Response

from fetchml_ray.api.requests import Driver, error_answer, read_body, with_file_names
from fetchml_ray.model.errors import Refused
from fetchml_ray.protocol import http
from fetchml_ray.system.units import KB

router = APIRouter()

_MAX_REQUEST = 16 * KB


@router.post(
    "/v1/nodes/certificate",
    response_model=http.Admitted,
    openapi_extra={
        "requestBody": {
            "content": {"application/json": {"schema": http.CertificateRequest.model_json_schema()}}
        }
    },
)
async def certificate(request: Request, driver: Driver) -> Response:
    """Signs a node's certificate. Only the home's token adds a machine, and gets Ray's token.

    A machine that has joined sends no token, and signs its request with the key that it has.
    """
    asked, encryption = await _read(request), driver.admin.encryption
    if given := request.headers.get("authorization"):
        expected = f"Bearer {driver.admin.home.token}".encode()
        allowed = hmac.compare_digest(given.encode(errors="replace"), expected)
    else:
        allowed = bool(asked and encryption and encryption.is_renewal(asked))
    if not allowed:
        return error_answer(401, "only the token in the head's home may add a machine")
    if not encryption:
        raise Refused("this cluster does not encrypt, so its machines need no certificate")
    if not asked:
        raise Refused("the request is not JSON with a certificate request in `request`")
    return with_file_names(encryption.admit(asked, with_token=bool(given)))


async def _read(request: Request) -> http.CertificateRequest | None:
    """Anyone may send this, so little of it is read."""
    with suppress(ValueError, Refused):
        return http.CertificateRequest.model_validate_json(await read_body(request, _MAX_REQUEST))
    return None
