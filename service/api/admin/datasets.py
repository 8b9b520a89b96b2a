"""Folders of photos to calibrate on."""

import asyncio
from pathlib import Path

from fastapi import APIRouter, Request
from pydantic import BaseModel

from detection.errors import ConflictError, NotFoundError
from engines.store import Store
from service.api.admin.bodies import limited, scratch
from service.api.context import service_of
from service.api.schemas import FILE, problems
from service.jobs.archives import unpack_photos
from service.jobs.ledger import Ledger
from service.settings import Settings, past_limit

router = APIRouter(tags=["datasets"], responses=problems(401))
_ARCHIVE = {"requestBody": {"required": True, "content": {"application/octet-stream": {"schema": FILE}}}}


class Dataset(BaseModel):
    name: str
    files: int
    bytes: int


class DatasetList(BaseModel):
    datasets: list[Dataset]


@router.get("/admin/datasets")
def list_datasets(request: Request) -> DatasetList:
    """The datasets in the store."""
    store = service_of(request).store
    with store.lock("datasets"):
        return DatasetList(datasets=[_describe(path) for path in sorted(store.datasets.glob("*")) if path.is_dir()])


@router.put("/admin/datasets/{name}", responses=problems(408, 409, 413, 422, 507), openapi_extra=_ARCHIVE)
async def put_dataset(name: str, request: Request) -> Dataset:
    """Stores the photos in a zip or tar, compressed or not, in place of any dataset of this name."""
    store, settings = service_of(request).store, service_of(request).settings
    store.dataset_path(name)
    limit = settings.max_archive_bytes
    body = limited(request, limit, past_limit("The archive", limit, "max_archive_bytes"))
    async with scratch(store) as folder:
        with (folder / "archive").open("wb") as file:
            async for chunk in body.stream():
                await asyncio.to_thread(file.write, chunk)
        return await asyncio.to_thread(_install, store, settings, name, folder)


@router.delete("/admin/datasets/{name}", status_code=204, responses=problems(404, 409, 422))
def delete_dataset(name: str, request: Request) -> None:
    """Removes a dataset that no unfinished build needs. Engines that were calibrated on it stay."""
    store = service_of(request).store
    with store.lock("datasets"):
        require_dataset(store, name)
        _remove(store, name)


def require_dataset(store: Store, name: str) -> None:
    """Raises `NotFoundError` unless the store has this dataset."""
    if not store.dataset_path(name).is_dir():
        raise NotFoundError(f"There is no dataset {name!r}. PUT a zip or tar of photos to /admin/datasets/{name}.")


def _install(store: Store, settings: Settings, name: str, folder: Path) -> Dataset:
    unpack_photos(folder / "archive", folder / "unpacked", settings)
    # All of the new photos are on disk before the old ones go.
    store.publish(folder / "unpacked", folder / "photos")
    with store.lock("datasets"):
        if store.dataset_path(name).exists():
            _remove(store, name)
        store.publish(folder / "photos", store.dataset_path(name))
        return _describe(store.dataset_path(name))


def _remove(store: Store, name: str) -> None:
    for job in Ledger(store).unfinished():
        if job.dataset == name:
            raise ConflictError(f"Build {job.id} needs the dataset {name}. Wait for it, or cancel it.")
    store.discard(store.dataset_path(name))


def _describe(folder: Path) -> Dataset:
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return Dataset(name=folder.name, files=len(sizes), bytes=sum(sizes))
