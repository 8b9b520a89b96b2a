"""FastAPI with an engine in each uvicorn worker: `uvicorn benchmarks.peers.fastapi_server:app --workers N`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import orjson
from fastapi import FastAPI, Request, Response

from benchmarks.peers.stock import StockDetector


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.detector = StockDetector(max_batch=1)
    yield


app = FastAPI(lifespan=_lifespan)


@app.post("/inference")
async def inference(request: Request) -> Response:
    (result,) = request.app.state.detector.detect([await request.body()])
    return Response(orjson.dumps(result), media_type="application/json")
