"""Routes by which a machine that joins gets its certificate. They check their own token."""

from fastapi import APIRouter

router = APIRouter()
