"""The public function `nuclens.train`."""

from importlib.util import find_spec
from typing import Unpack

from nuclens.api.inputs import list_image_sources, open_pipeline, to_path
from nuclens.api.options import ExecutionOptions, InputOptions, PathLike, Paths, document_options
from nuclens.api.settings import resolve_settings
from nuclens.core.arguments import to_boolean, to_integer
from nuclens.core.array_types import ProgressCallback
from nuclens.core.errors import UsageError
from nuclens.core.parallel import resolve_worker_count
from nuclens.runs.run import Run
from nuclens.segmentation.network.presets import DEFAULT_METHOD, NETWORK_PRESETS
from nuclens.training.workflow import Training, run_training

_MAX_MINUTES = 600
_MAX_STEP_COUNT = 100_000


@document_options(InputOptions, ExecutionOptions)
def train(
    output: PathLike,
    *,
    images: Paths | None = None,
    labels: PathLike | None = None,
    complete: bool = False,
    run: Run | PathLike | None = None,
    method: str = DEFAULT_METHOD,
    model: PathLike | None = None,
    minutes: float = 5,
    steps: int | None = None,
    diameter_px: float | None = None,
    workers: int | None = None,
    on_progress: ProgressCallback | None = None,
    **read_options: Unpack[InputOptions],
) -> Training:
    """Fine-tune the network on annotated nuclei, and score it before and after on a holdout set.

    The annotations are masks (``images`` and ``labels``), the grades and corrections of a ``run``, or both.
    About 20% of the nuclei are held out. The model is written whether or not its scores improve. This
    function requires the ``train`` extra.

    Parameters
    ----------
    output : path-like
        The ONNX file to create, for the ``model`` argument of :func:`nuclens.segment`. It must not exist.
    images : path-like or iterable of path-like, optional
        The image files or directories to which ``labels`` belong. With ``run`` and without ``labels``, the
        new location of the run's images.
    labels : path-like, optional
        A mask, or a directory of masks, of the images or of regions in them. Pixels that are not annotated
        are ignored.
    complete : bool, default False
        Whether the masks outline every nucleus. If so, any other object that the network detects is used as
        an example of background.
    run : Run or path-like, optional
        A reviewed or corrected run. The nuclei that most of their reviewers graded good are used as
        annotations, and so are the manual outlines that have no grade.
    method : {"network", "accurate"}, default "network"
        The method whose network is fine-tuned.
    model : path-like, optional
        An ONNX file with the initial weights. The default is the built-in model of ``method``.
    minutes : float, default 5
        The time limit of the training, greater than 0 and at most 600. It is ignored if ``steps`` is
        specified.
    steps : int, optional
        The number of optimizer steps, from 1 to 100,000. The result is reproducible only if it is specified.
    diameter_px : float, optional
        The typical nucleus diameter in pixels. By default, it is estimated for each image.

    Returns
    -------
    Training
        The path of the model, its holdout scores before and after training, and the regions that were used.

    Raises
    ------
    UsageError
        If the ``train`` extra is not installed, an argument is invalid, ``output`` exists, fewer than 20
        nuclei are annotated, or every training region overlaps the holdout set.
    InputError
        If an image or mask cannot be read, or a mask matches no unique image.
    TypeError
        If ``read_options`` contains an unknown keyword.
    """
    settings = resolve_settings(read_options, diameter_px=diameter_px, model=model)
    output_path = to_path(output)
    worker_count = resolve_worker_count(workers)
    complete = to_boolean("--complete", complete)
    step_count = None if steps is None else to_integer("--steps", steps)
    if not (find_spec("torch") and find_spec("onnx")):
        raise UsageError("Training needs the 'train' extra. Install it as the README describes under Extras.")
    if not 0 < minutes <= _MAX_MINUTES:
        raise UsageError(f"--minutes must be greater than 0 and at most {_MAX_MINUTES}; got {minutes}.")
    if step_count is not None and not 1 <= step_count <= _MAX_STEP_COUNT:
        raise UsageError(f"--steps must be between 1 and {_MAX_STEP_COUNT:,}; got {step_count}.")
    if output_path.exists():
        raise UsageError(f"{output_path} exists, and runs may depend on it. Pass a new file name as -o.")
    if method not in NETWORK_PRESETS:
        raise UsageError(f"--method {method} cannot be trained. Pass {' or '.join(NETWORK_PRESETS)}.")
    if not (images if labels else run):
        raise UsageError("Pass --images and --labels, or a reviewed or corrected run as --run, or both.")
    return run_training(
        output_path,
        image_sources=list_image_sources(images, settings) if labels and images else [],
        labels_path=to_path(labels) if labels else None,
        is_complete=complete,
        run_context=open_pipeline(run, None if labels else images, worker_count) if run else None,
        method=method,
        initial_model_path=settings.model,
        time_limit_s=60 * minutes,
        step_count=step_count,
        diameter_px=settings.diameter_px,
        worker_count=worker_count,
        on_progress=on_progress,
    )
