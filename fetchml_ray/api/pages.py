"""Routes that hand out the pages of `fetchml ui`. They hold no data, and so ask for no token."""

from fastapi import APIRouter

router = APIRouter()
