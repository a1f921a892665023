"""The HTTP interface of a `Scorer`: its routes, its limits, and how requests are answered together."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import raygnn
from raygnn.scoring.scorer import Prediction, Scorer
from raygnn.spec.errors import InputError, RunError, excerpt
from raygnn.spec.units import MB

MOST_BYTES, MOST_SEEDS, MOST_NODES, MOST_EDGES, MOST_K = MB, 1000, 1000, 10_000, 1000
_ROW = {"type": "object"}
_EDGE = {"anyOf": [_ROW, {"type": "array", "minItems": 2, "maxItems": 4}]}

Answer = list[Prediction] | InputError | RunError


def _rows(most: int, schema: dict[str, Any]) -> Any:
    """Return the type of a list of rows, or of such lists by type. The scorer checks the rows, and names their keys."""

    def check(given: Any) -> Any:
        lists = given.values() if isinstance(given, dict) else [given]
        if sum(len(each) for each in lists if isinstance(each, list)) > most:
            raise ValueError(f"may have {most:,} rows at most. Send fewer")
        return given

    rows = {"type": "array", "items": schema, "maxItems": most}
    either = {"anyOf": [rows, {"type": "object", "additionalProperties": rows}]}
    return Annotated[Any, AfterValidator(check), WithJsonSchema(either)]


_Id = Annotated[Any, WithJsonSchema({"type": ["integer", "string"]})]
_Nodes, _Edges = _rows(MOST_NODES, _ROW), _rows(MOST_EDGES, _EDGE)


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    nodes: _Nodes = Field(None, description="New nodes as raw rows, for this request alone.")  # type: ignore[valid-type]
    edges: _Edges = Field(None, description="New edges, for this request alone.")  # type: ignore[valid-type]

    @property
    def is_plain(self) -> bool:
        return self.nodes is None and self.edges is None


class ScoreRequest(_Request):
    ids: list[_Id] | None = Field(None, max_length=MOST_SEEDS, description="By default, those of the new nodes.")
    time: Annotated[Any, WithJsonSchema({"type": ["number", "string"]})] = None


class PairsRequest(_Request):
    pairs: list[Annotated[Any, WithJsonSchema(_EDGE)]] = Field(max_length=MOST_SEEDS)


class TopKRequest(_Request):
    ids: list[_Id] | None = Field(None, max_length=MOST_SEEDS // 10, description="By default, those of the new nodes.")
    k: int = Field(10, ge=1, le=MOST_K)
    relation: str | None = None
    repeats: bool = False


class Predictions(BaseModel):
    predictions: list[dict[str, Any]] = Field(description="Rows with the columns of raygnn predict.")


class Problem(BaseModel):
    field: str = Field(description="The part of the request that is at fault, as in nodes[0].size.")
    error: str


class Endpoint:
    """One replica's scorer."""

    def __init__(self, scorer: Scorer) -> None:
        scorer.warm_up()
        self._scorer = scorer

    def answer(self, requests: Sequence[_Request]) -> list[Answer]:
        """Answer several requests. Those that only list known ids or pairs share a pass of the model."""
        answers, alike = dict[int, Answer](), defaultdict[str, dict[int, _Request]](dict)
        for at, request in enumerate(requests):
            alike[_kind(request)][at] = request
        for kind, group in alike.items():
            if kind and len(group) > 1:
                answers |= self._together(group)
        return [answers[at] if at in answers else self._alone(each) for at, each in enumerate(requests)]

    def app(self, ask: Callable[[_Request], Awaitable[Answer]]) -> FastAPI:
        """Return the routes. `ask` passes a request on to `answer`."""
        app = FastAPI(title="raygnn", version=raygnn.__version__, docs_url=None, redoc_url=None)
        problems: dict[int | str, dict[str, Any]] = {status: {"model": Problem} for status in (413, 422)}
        app.add_middleware(_BodyLimit)
        app.add_exception_handler(RequestValidationError, _invalid)
        app.add_exception_handler(HTTPException, _refused)

        async def respond(request: _Request) -> Any:
            if not isinstance(answer := await ask(request), Exception):
                return {"predictions": answer}
            field, _, problem = str(answer).partition(": ")
            return _problem(422, field, problem) if isinstance(answer, InputError) else _problem(500, "", str(answer))

        @app.post("/score", response_model=Predictions, responses=problems)
        async def score(request: ScoreRequest) -> Any:
            """Score known or new nodes."""
            return await respond(request)

        @app.post("/pairs", response_model=Predictions, responses=problems)
        async def pairs(request: PairsRequest) -> Any:
            """Score pairs of nodes, for a task on edges."""
            return await respond(request)

        @app.post("/top-k", response_model=Predictions, responses=problems)
        async def top_k(request: TopKRequest) -> Any:
            """Recommend targets for some sources, for link prediction."""
            return await respond(request)

        @app.get("/health")
        async def health() -> dict[str, str]:
            """Answer once a replica has loaded the model."""
            return {"status": "ok", "task": self._scorer.task, "version": self._scorer.version}

        return app

    def _alone(self, request: _Request) -> Answer:
        scorer = self._scorer
        methods: dict[type, Any] = {
            ScoreRequest: scorer.score,
            PairsRequest: scorer.score_pairs,
            TopKRequest: scorer.top_k,
        }
        try:
            return list(methods[type(request)](**dict(request)))
        except (InputError, RunError) as error:
            return error
        except Exception as error:  # It must not fail the requests that happen to be in its batch.
            return RunError(f"{type(error).__name__}: {excerpt(error, 300)}")

    def _together(self, requests: dict[int, _Request]) -> dict[int, Answer]:
        """Answer like requests as one. If any is bad, return nothing, so that each is answered by itself."""
        first = next(iter(requests.values()))
        field = "ids" if isinstance(first, ScoreRequest) else "pairs"
        seeds = [seed for each in requests.values() for seed in getattr(each, field)]
        if len(seeds) > MOST_SEEDS:
            return {}
        rows = self._alone(first.model_copy(update={field: seeds}))
        if isinstance(rows, Exception):
            return {}
        left = iter(rows)
        return {at: [next(left) for _ in getattr(each, field)] for at, each in requests.items()}


def _kind(request: _Request) -> str:
    """Return a key that is the same for requests that can be joined, or ""."""
    if isinstance(request, ScoreRequest) and request.is_plain and request.ids:
        return f"ids {request.time!r}"
    return "pairs" * (isinstance(request, PairsRequest) and request.is_plain)


def _problem(status: int, field: str, error: str) -> JSONResponse:
    texts = {"field": field, "error": error}
    return JSONResponse({key: text.encode(errors="replace").decode() for key, text in texts.items()}, status)


async def _invalid(request: Request, error: Any) -> JSONResponse:
    first = error.errors()[0]
    if len(first["loc"]) == 1 or first["type"] == "json_invalid":
        return _problem(422, "body", "expected a JSON object, sent with Content-Type: application/json")
    return _problem(422, excerpt(first["loc"][1]), first["msg"].removeprefix("Value error, "))


async def _refused(request: Request, error: Any) -> JSONResponse:
    return _problem(error.status_code, "path" if error.status_code in (404, 405) else "body", error.detail)


class _BodyLimit:
    """Refuses a request as soon as too much of its body has arrived."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MOST_BYTES:
                raise HTTPException(413, f"may have {MOST_BYTES:,} bytes at most. Send several smaller requests")
            return message

        await self._app(scope, counted, send)
