"""Telling URLs from paths, and keeping credentials out of both."""

import os
import re
from pathlib import PurePath

from speccache.errors import UsageError

LOCAL_PREFIX = re.compile(r"^(file|local)://")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+(://|::))")
# `user:password@`, where a secret may hold a slash; a token as an HTTP user; a signed query.
_CREDENTIALS = re.compile(r"://[^/@:]*:(?![0-9]+/|/).*@|https?://[^/]*@|://.*\?.*=")
# What pathlib makes of a URL.
_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|abfss?|az|hdfs|s?ftp|https?|hf|memory):/(?!/)")


def is_url(location: str) -> bool:
    if _FLATTENED_URL.match(location):
        raise UsageError(
            f"A location that starts with {location.partition('/')[0]}/ is a URL that has lost a "
            "slash, as it does in a pathlib.Path. Give it as a string, with ://."
        )
    return "://" in location and bool(_URL.match(location)) and not LOCAL_PREFIX.match(location)


def is_hub_repository(location: str) -> bool:
    """The Hub's buckets have no commits, and are used through fsspec like any other URL."""
    return location.startswith("hf://") and not location.startswith("hf://buckets/")


def require_no_credentials(location: str) -> str:
    """Refuse a URL that holds a secret, since locations are shown in messages and logs."""
    if is_url(location) and _CREDENTIALS.search(location):
        raise UsageError(
            "The URL holds credentials or a query, which would reach messages and logs. Give the "
            "bare URL, and put them into the environment (such as AWS_SECRET_ACCESS_KEY) or "
            "fsspec's configuration."
        )
    return location


def require_apart(source: str, destination: str) -> None:
    """Refuse to write a new cache into one that is being read. Both are a store's `address`."""
    outer, inner = (
        PurePath(a if is_url(a) else os.path.realpath(a)) for a in (source, destination)
    )
    if inner.is_relative_to(outer):
        relation = "is the source" if inner == outer else f"lies in {source}"
        raise UsageError(f"{destination} {relation}, which is never changed. Give another folder.")
