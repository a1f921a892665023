"""The `raygnn` command. It only parses arguments, calls the Python API and chooses the exit status."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import raygnn
from raygnn.spec.errors import RESUMABLE, InputError, Interrupted, RunError
from raygnn.storage.cache_folder import take_users_home

app = typer.Typer(
    help="Train graph neural networks on Ray.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="The job file.", readable=False)]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as training.epochs=3.")
]
Cluster = Annotated[str, typer.Option(metavar="URL", help="The cluster's dashboard.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"raygnn {raygnn.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command()
def init(
    job: Annotated[Path, typer.Argument(metavar="[JOB.yaml]", help="The file to write.", readable=False)] = Path(
        "job.yaml"
    ),
    nodes: Annotated[str | None, typer.Option(metavar="TABLE", help="Your table of nodes.")] = None,
    edges: Annotated[str | None, typer.Option(metavar="TABLE", help="Your table of edges.")] = None,
    database: Annotated[
        str | None, typer.Option(metavar="PATH", help="A SQLite or DuckDB file, or a folder of tables.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to predict. In a database, TABLE.COLUMN.")
    ] = None,
) -> None:
    """Write a job file that is ready to run: for a generated graph, or guessed from your tables or database."""
    with _exit_status():
        from raygnn.api.starter import write_starter

        print(*write_starter(job, nodes, edges, label, database), sep="\n")


@app.command()
def run(
    job: JobFile,
    overrides: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a run that cannot be resumed.")] = False,
) -> None:
    """Train a model, and write its metrics, weights and predictions to a run folder."""
    with _exit_status():
        from raygnn.jobs.background.channel import TAG_VARIABLE, EventSender

        if (tag := os.environ.pop(TAG_VARIABLE, None)) is None:
            raygnn.train(job, overrides=_parsed(overrides), overwrite=overwrite)
            return
        with EventSender(sys.stdout.fileno(), tag) as sender:  # `raygnn submit` or `raygnn.start` sent this job.
            from raygnn.jobs.background.driver import train_submitted

            train_submitted(job, _parsed(overrides), overwrite, sender)


@app.command()
def tune(
    job: JobFile,
    overrides: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a search that cannot be resumed.")] = False,
) -> None:
    """Search over the settings in the job's tune section with Ray Tune, and finish the best run."""
    with _exit_status():
        raygnn.tune(job, overrides=_parsed(overrides), overwrite=overwrite)


@app.command()
def submit(
    job: JobFile,
    overrides: Overrides = None,
    cluster: Cluster = "http://127.0.0.1:8265",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a run that cannot be resumed.")] = False,
) -> None:
    """Send a job, its inputs and its code to a Ray cluster, and follow its log. Ctrl-C leaves it running."""
    with _exit_status():
        from raygnn.jobs.background.dashboard import without_credentials

        running = raygnn.start(job, cluster=cluster, overrides=_parsed(overrides), overwrite=overwrite)
        address = without_credentials(cluster)
        print(f"Sent as {running.name}. To stop it: ray job stop --address {address} {running.name}", flush=True)
        running.watch()
        print(f"To copy the run here: raygnn fetch {running.name} --cluster {address}")


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A Ray job's name, or a run's path on the head.")],
    cluster: Cluster = "http://127.0.0.1:8265",
    output: Annotated[
        str | None, typer.Option(metavar="DIR", help="A new or empty folder, instead of ~/raygnn_runs/NAME.")
    ] = None,
    model_only: Annotated[
        bool, typer.Option("--model-only", help="Leave out the predictions, events and checkpoints.")
    ] = False,
) -> None:
    """Copy a run of up to 2GB from a cluster to this machine, through the cluster's dashboard."""
    with _exit_status():
        run = raygnn.fetch(name, cluster=cluster, output=output, model_only=model_only)
        print(f"The run is in {run.path}. Its status is {run.result['status']}")


@app.command(hidden=True)
def offer_run(tag: str, run: str, result: str = "", ended: float = 0, model_only: bool = False) -> None:
    """The cluster's side of `raygnn fetch`."""
    from raygnn.jobs.background.channel import EventSender
    from raygnn.jobs.background.offer import offer

    with _exit_status(), EventSender(sys.stdout.fileno(), tag) as sender:
        offer(run, sender, model_only=model_only, result=result, ended=ended)


@app.command(hidden=True)
def run_for_parent(job_descriptor: int, events_descriptor: int) -> None:
    """The child process of `raygnn.start`."""
    with _exit_status():
        from raygnn.jobs.background.process import run_for_parent

        run_for_parent(job_descriptor, events_descriptor)


@app.command()
def plan(
    job: Annotated[str | None, typer.Argument(metavar="[JOB.yaml]", help="The job file.")] = None,
    overrides: Overrides = None,
    cluster: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NODES",
            help="Plan for these nodes: count=4,memory=256GB,cpus=32,gpus=4. May be repeated.",
        ),
    ] = None,
    dimensions: Annotated[
        str | None,
        typer.Option(metavar="GRAPH", help="Plan for this graph: nodes=111M,edges=1.6B,features=128."),
    ] = None,
) -> None:
    """Print the actors and memory planned for each node, and their start order. No trainer is started."""
    with _exit_status():
        if job is not None and "=" in job and not os.path.exists(job):  # noqa: PTH110 - it never raises
            overrides = [job, *(overrides or [])]
            job = None
        planned = raygnn.plan(job, overrides=_parsed(overrides), cluster=cluster, dimensions=dimensions)
        print(str(planned).removesuffix(planned.problem or "").rstrip(), flush=True)
        if planned.problem is not None:
            raise InputError(planned.problem)


@app.command()
def partition(
    job: JobFile,
    output: Annotated[str, typer.Option(metavar="STORE", help="The folder to write.")],
    overrides: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another store there.")] = False,
) -> None:
    """Partition the job's graph, write it as a store, and print its edge cut and balance."""
    with _exit_status():
        print(raygnn.partition(job, output=output, overrides=_parsed(overrides), overwrite=overwrite))


@app.command()
def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder. It is not changed.")],
    output: Annotated[str, typer.Option(metavar="DIR", help="The folder for the Parquet files.")],
    overrides: Overrides = None,
    graph: Annotated[
        Path | None,
        typer.Option(metavar="JOB.yaml", help="Predict on this job's graph, with its resources.", readable=False),
    ] = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="IDS", help="Only these nodes: a file of ids, or ids with commas between.")
    ] = None,
    pairs: Annotated[
        str | None, typer.Option(metavar="FILE", help="For a task on edges: score this table's pairs of ids instead.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="For links: the K best new targets for each of the seeds.")
    ] = None,
    embeddings: Annotated[bool, typer.Option("--embeddings", help="Write each node's embedding too.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace finished predictions there.")] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the code that the run folder holds or names.")
    ] = False,
) -> None:
    """Predict with a run's model, exactly and layer by layer, on its graph or on a new one."""
    with _exit_status():
        raygnn.predict(
            run,
            output=output,
            graph=graph,
            seeds=seeds,
            pairs=pairs,
            top_k=top_k,
            embeddings=embeddings,
            overrides=_parsed(overrides),
            overwrite=overwrite,
            trust_code=trust_code,
        )


@app.command()
def serve(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder. It is not changed.")],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen. Requests are not authenticated.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65_535)] = 8000,
    replicas: Annotated[int, typer.Option(metavar="N", help="How many processes score, each on one core.")] = 1,
    graph: Annotated[str | None, typer.Option(metavar="JOB.yaml", help="Score on this job's graph.")] = None,
    num_neighbors: Annotated[
        str | None, typer.Option(metavar="FAN-OUTS", help="Sample so many neighbours in each hop, as in 15,10.")
    ] = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Run the code that the run folder holds or names.")
    ] = False,
) -> None:
    """Answer HTTP requests for a run's scores, with Ray Serve on this machine."""
    with _exit_status():
        from raygnn.api.serving import serve

        args = {"run": run, "graph": graph, "num_neighbors": num_neighbors, "trust_code": trust_code}
        serve(args | {"replicas": replicas}, host, port)


@app.command()
def report(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run's folder. The run may be under way, or have crashed.")
    ],
    others: Annotated[
        list[str] | None, typer.Argument(metavar="[OTHER_RUN]...", help="Runs to compare with it.")
    ] = None,
    output: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Where to write the page, if not to RUN/report.html.")
    ] = None,
) -> None:
    """Show a run's result, where its time went and what would help, or compare runs on quality and speed."""
    with _exit_status():
        print(result := raygnn.report(run, *(others or ()), output=output))
        if result.path is not None:
            print(f"\nCharts are in {result.path}")


@app.command()
def runs(
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="A path or a bucket's URI. By default, ~/raygnn_runs.")
    ] = None,
) -> None:
    """List the runs below a folder, with their status, their score and the settings in which they differ."""
    with _exit_status():
        from raygnn.api.reporting import list_runs

        print(list_runs(folder))


cache = typer.Typer(
    help="List or remove the stores that jobs have cached.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(cache, name="cache")
CacheDir = Annotated[str | None, typer.Option(metavar="DIR", help="A graph.cache_dir, instead of the default folder.")]


@cache.command("list")
def list_cache(cache_dir: CacheDir = None) -> None:
    """Print each cached store's size, last use and graph."""
    with _exit_status():
        from raygnn.api.caching import describe_cache

        print(*describe_cache(cache_dir), sep="\n")


@cache.command()
def prune(
    cache_dir: CacheDir = None,
    older_than: Annotated[
        float, typer.Option(metavar="DAYS", help="Keep the stores that were used in the last DAYS days.")
    ] = 0,
) -> None:
    """Remove the cached stores that no job is using."""
    with _exit_status():
        from raygnn.api.caching import prune_cache

        for line in prune_cache(cache_dir, older_than):
            print(line, flush=True)


@app.command()
def check(
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as resources.device=cpu.")
    ] = None,
) -> None:
    """Check in about a minute that this machine or cluster trains correctly, on all its GPUs or else on CPUs."""
    with _exit_status():
        from raygnn.api.checking import check

        if not check(_parsed(overrides), lambda line: print(line, flush=True)):
            raise typer.Exit(1)


@app.command()
def precompile() -> None:
    """Compile raygnn's kernels now, as when you build an image. Otherwise the first job on each machine does it."""
    from raygnn.jobs.precompile import precompile

    with _exit_status():
        precompile()


@app.command()
def schema() -> None:
    """Print the JSON Schema of a job file, for editors."""
    from raygnn.api.starter import schema_text

    print(schema_text(), end="")


def _parsed(overrides: list[str] | None) -> dict[str, object]:
    from raygnn.spec.loading.loader import parse_overrides

    return parse_overrides(overrides or [])


@contextmanager
def _exit_status() -> Iterator[None]:
    """Print an expected error without a traceback, and exit: 2 for bad input, 75 if the run can resume, or else 1."""
    try:
        yield
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        resumable = isinstance(error, RunError) and error.resumable
        raise typer.Exit(2 if isinstance(error, InputError) else RESUMABLE if resumable else 1) from None
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(RESUMABLE if isinstance(interrupt, Interrupted) else 1) from None


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    take_users_home()
    try:
        app(prog_name="raygnn")
    finally:
        gc.freeze()  # Python would spend a second on collecting torch's objects as it exits.
