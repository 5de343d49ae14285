"""The HTTP API of the review page. Each request must be same-origin and send the secret from the URL."""

import mimetypes
import secrets
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Self

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, NonNegativeInt, field_serializer

from nuclens.core.errors import NuclensError
from nuclens.quality.grades import Grade
from nuclens.quality.grading_order import Order
from nuclens.reporting.html_output import encode_jpeg_data_url
from nuclens.review_server.session import NucleusKey, ReviewerGrades, ReviewSession
from nuclens.review_server.thumbnails import draw_thumbnails

SECRET_HEADER = "X-Nuclens-Secret"
_ALLOWED_HOSTNAMES = ("127.0.0.1", "localhost")
_QUEUE_LENGTH = 200
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; "
    "frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class _NucleusReference(BaseModel):
    image_id: str
    outline_hash: int

    @classmethod
    def from_key(cls, key: NucleusKey) -> Self:
        return cls(image_id=key.image_id, outline_hash=key.outline_hash)

    @property
    def key(self) -> NucleusKey:
        return NucleusKey(self.image_id, self.outline_hash)

    @field_serializer("outline_hash")
    def serialize_outline_hash(self, outline_hash: int) -> str:
        """Serialize `outline_hash` as a string, because JavaScript rounds integers above 2**53."""
        return str(outline_hash)


class _ReviewerRequest(BaseModel):
    reviewer: str


class _QueueRequest(_ReviewerRequest):
    order: Order
    skipped_count: NonNegativeInt = 0


class _GradeRequest(_ReviewerRequest, _NucleusReference):
    grade: Grade | None
    expected_grade: Grade | None = None


class _SessionResponse(BaseModel):
    run_name: str
    nucleus_count: int
    reviewers: list[str]
    default_reviewer: str | None
    default_order: Order


class _GradedNucleus(_NucleusReference):
    label: int
    grade: Grade


class _GradeList(BaseModel):
    nuclei: list[_GradedNucleus]
    filtered_count: int
    orphaned_count: int

    @classmethod
    def from_grades(cls, grades: ReviewerGrades) -> Self:
        nuclei = [
            _GradedNucleus(image_id=key.image_id, outline_hash=key.outline_hash, label=label, grade=grade)
            for key, label, grade in grades.nuclei
        ]
        return cls(nuclei=nuclei, filtered_count=grades.filtered_count, orphaned_count=grades.orphaned_count)


class _QueueResponse(BaseModel):
    reviewer: str
    nuclei: list[_NucleusReference]
    grades: _GradeList


class _GradeResponse(BaseModel):
    previous_grade: Grade | None
    grades: _GradeList


class _ThumbnailsResponse(BaseModel):
    label: int
    data_urls: dict[str, str]


def build_app(
    session: ReviewSession, secret: str, default_reviewer: str | None, default_order: Order
) -> FastAPI:
    """Create the application that serves the static files and the API of `session`.

    Parameters
    ----------
    secret
        The value that each API request must send in the `SECRET_HEADER` header.
    default_reviewer, default_order
        The initial values of the page's form. If `default_reviewer` is None, the page asks for a name.
        It also asks once another reviewer has used this server, because a new tab may belong to either.
    """
    app = FastAPI(openapi_url=None)
    active_reviewers: set[str] = set()

    @app.middleware("http")
    async def authorize_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if _is_authorized(request, secret):
            response = await call_next(request)
        else:
            message = "Open the link that `nuclens review` printed."
            response = JSONResponse({"error": message}, HTTPStatus.FORBIDDEN)
        response.headers.update(_SECURITY_HEADERS)
        return response

    @app.exception_handler(NuclensError)
    def handle_error(_: Request, error: NuclensError) -> Response:
        return JSONResponse({"error": str(error)}, HTTPStatus.CONFLICT)

    @app.post("/api/session")
    def get_session() -> _SessionResponse:
        return _SessionResponse(
            run_name=session.run_name,
            nucleus_count=len(session),
            reviewers=session.list_reviewers(),
            default_reviewer=default_reviewer if active_reviewers <= {default_reviewer} else None,
            default_order=default_order,
        )

    @app.post("/api/queue")
    def get_queue(request: _QueueRequest) -> _QueueResponse:
        reviewer = session.resolve_reviewer_name(request.reviewer)
        active_reviewers.add(reviewer)
        grades = session.read_reviewer_grades(reviewer)
        keys = session.list_ungraded(grades, request.order, _QUEUE_LENGTH + request.skipped_count)
        return _QueueResponse(
            reviewer=reviewer,
            nuclei=[_NucleusReference.from_key(key) for key in keys],
            grades=_GradeList.from_grades(grades),
        )

    @app.post("/api/thumbnails")
    def get_thumbnails(nucleus: _NucleusReference) -> _ThumbnailsResponse:
        crop = session.read_crop(nucleus.key)
        data_urls = {name: encode_jpeg_data_url(rgb) for name, rgb in draw_thumbnails(crop).items()}
        return _ThumbnailsResponse(label=crop.label, data_urls=data_urls)

    @app.post("/api/grade")
    def replace_grade(request: _GradeRequest) -> _GradeResponse:
        reviewer = session.resolve_reviewer_name(request.reviewer)
        previous_grade = session.replace_grade(reviewer, request.key, request.expected_grade, request.grade)
        grades = session.read_reviewer_grades(reviewer)
        return _GradeResponse(previous_grade=previous_grade, grades=_GradeList.from_grades(grades))

    # The Windows registry may map .js to text/plain, which browsers refuse to execute.
    mimetypes.add_type("text/javascript", ".js")
    mimetypes.add_type("text/css", ".css")
    app.mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True))
    return app


def _is_authorized(request: Request, secret: str) -> bool:
    host = request.headers.get("host", "")
    if host.partition(":")[0] not in _ALLOWED_HOSTNAMES:  # This check prevents DNS rebinding.
        return False
    expected_origin = f"http://{host}"
    if request.headers.get("origin", expected_origin) != expected_origin:
        return False
    if request.method == "GET":  # GET serves only the static files, which contain no data.
        return True
    return secrets.compare_digest(request.headers.get(SECRET_HEADER, "").encode(), secret.encode())
