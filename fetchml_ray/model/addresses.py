"""Addresses in object storage, and the headers and query for reaching MLflow through the driver."""

import re

PASSED_ON = "X-Fetchml-Passed-On"
"""The header of an answer that is another server's, and not the driver's own."""
PASSED_BACK = ("Content-Type", "Content-Disposition", "Cache-Control")
"""The headers of such an answer that reach the browser."""
MLFLOW_RUNS = "workflowType=machine_learning"
"""Without this query, MLflow opens on its pages for generative AI."""
S3_SCHEME = "s3://"


def s3_address(text: str) -> str:
    """Checks an address, and returns it without a slash at its end."""
    if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]{1,62}(/(?!\.+(/|$))[\w.=+@-]+)*/?", text):
        raise ValueError(
            f"{text!r:.80} is not like s3://BUCKET/PREFIX, of letters, digits and . _ - = + @"
        )
    return text.rstrip("/")
