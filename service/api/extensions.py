"""What is added to the core service: other clients' protocols, the console, and the watch for drift."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter

from engines.store import Store
from service import drift
from service.api.context import Service
from service.clients import deepstack, kserve
from service.clients.formats import other_format as other_format
from service.console import routes as console
from service.metrics.exchange import Snapshot
from service.worker.sampling import Observer

ROUTERS: list[APIRouter] = [kserve.router, deepstack.router, console.router]
SCRAPE_HOOKS: list[Callable[[Service], Snapshot]] = [drift.drift_metrics]
"""Each is called in a thread for every scrape, and gives the whole server's values of metrics in the catalog."""


def observers(store: Store, folder: Path) -> list[Observer]:
    """Made once in each worker. `folder` is private to this server, and shared by its workers."""
    return [drift.DriftObserver(store, folder)]


def error_body(path: str, detail: str) -> dict[str, Any]:
    """An error's JSON, with the cause also where the clients of this path look for it."""
    if path.startswith(deepstack.router.prefix):
        return {"detail": detail, "success": False, "error": detail}
    if path.startswith(kserve.router.prefix):
        return {"detail": detail, "error": detail}
    return {"detail": detail}
